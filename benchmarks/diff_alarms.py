"""How often `kvfill diff` fails a whole grid of simulated noise, with and without a slowdown."""

import random

from tests.support.noise import failure_rate, spiky

TRIALS = 1000
GRIDS = (1, 12, 60)
BETWEEN_STARTS = {"sigmas": (0.005, 0.005), "start_sigma": 0.021}
CASES = {
    "3 repeats": {},
    "2 repeats": {"repeats": (2, 2)},
    "10 repeats": {"repeats": (10, 10)},
    "3 repeats, one in ten disturbed": {"noise": spiky},
    "3 repeats, B four times as noisy": {"sigmas": (0.03, 0.12)},
    "3 repeats, B twelve times as noisy": {"sigmas": (0.01, 0.12)},
    "10 against 3 repeats, B four times as noisy": {"repeats": (10, 3), "sigmas": (0.03, 0.12)},
    "10 against 2 repeats, B four times as noisy": {"repeats": (10, 2), "sigmas": (0.03, 0.12)},
    "1 start, and starts differ by 3%": BETWEEN_STARTS,
    "3 starts that differ by 3%": BETWEEN_STARTS | {"starts": 3},
    "3 such starts, B 30% slower": BETWEEN_STARTS | {"starts": 3, "slowdown": 1.3},
    "3 repeats, B 20% slower": {"slowdown": 1.2},
    "10 repeats, B 10% slower": {"slowdown": 1.1, "repeats": (10, 10)},
}


def main():
    print("| Fails, of grids of | " + " | ".join(map(str, GRIDS)) + " points |")
    print("|---" * (1 + len(GRIDS)) + "|")
    for name, case in CASES.items():
        rates = [failure_rate(random.Random(0), TRIALS, points, **case) for points in GRIDS]
        print(f"| {name} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)


if __name__ == "__main__":
    main()
