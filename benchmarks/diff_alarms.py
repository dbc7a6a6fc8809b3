"""How often `kvfill diff` passes and fails a whole grid of simulated noise."""

import random

from tests.support.noise import shares_of_exits

TRIALS = 400
GRIDS = (1, 6)
BETWEEN_STARTS = {"sigmas": (0.01, 0.01), "start_sigma": 0.021, "limit": 10}
THREE_STARTS = BETWEEN_STARTS | {"starts": 3}
CASES = {
    "Equal, limit 10%, 1 start": BETWEEN_STARTS,
    "Equal, limit 10%, 3 starts": THREE_STARTS,
    "B 25% slower, limit 10%, 1 start": BETWEEN_STARTS | {"slowdown": 1.25},
    "B 25% slower, limit 10%, 3 starts": THREE_STARTS | {"slowdown": 1.25},
}


def main():
    print("| Passes / fails, of grids of | " + " | ".join(map(str, GRIDS)) + " points |")
    print("|---" * (1 + len(GRIDS)) + "|")
    for name, case in CASES.items():
        shares = [shares_of_exits(random.Random(0), TRIALS, points, **case) for points in GRIDS]
        cells = [f"{each[0]:.0%} / {each[3]:.1%}" for each in shares]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
