"""Holds trials of `size` on SmolLM2 against other ways to the same figures, in turns.

`warm`: against the same window, reached by replaying all that comes before it.
`peer`: against `vllm bench serve`, with the same requests at the same rate.
`change`: `--replicas` against itself, and against a server whose steps take 3% longer. It always
runs on the known clock.

With `--known-clock`, which needs the latest vLLM, a step takes 10 ms and 0.3 ms for each request in
place of the model's time. That has a GPU's numbers of requests, and little of the machine's noise.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measuring import print_headings, print_row
from kvfill.measure import SizeConfig, diff, size
from kvfill.measure.progress import ignore
from kvfill.measure.results.intervals import paired_change
from kvfill.measure.sizing.job import sizer_of
from kvfill.measure.sizing.plan import plan_of
from kvfill.measure.sizing.trials import Attempt, Setting
from tests.support.engines import SMOLLM, SMOLLM_FLAGS
from tests.support.pools import steady, write_trace
from tests.support.servers import serving


class Scale(NamedTuple):
    target_ms: float  # far above the server's pace, which a warm start therefore has to learn
    rate: float
    output_len: int


ON_A_CPU, ON_THE_CLOCK = Scale(250, 1.5, 32), Scale(50, 12, 128)


def sizer_for(server, folder, scale, requests, window):
    trace = write_trace(folder / "trace.jsonl", requests)
    settings = {"max_tpot_ms": scale.target_ms, "window": window}
    return sizer_of(SizeConfig(url=server.url, prompts=trace, **settings), ignore)


def trial_of(sizer, lead):
    simulator = sizer.simulator
    share = simulator.hardest(1, "time")
    plan = plan_of(share, simulator.prefixes, simulator.model, simulator.slo, lead)
    return sizer.run_once(Attempt(Setting(1, "time"), plan, None)).trial


@contextlib.contextmanager
def warm(server, folder, scale):
    """Arrivals are random and grow denser, and a request takes about as long as the window."""
    draw, outputs = random.Random(0), (scale.output_len, 5 * scale.output_len)
    requests = [
        (24 * draw.random() ** 0.6, draw.randint(200, 1200), draw.randint(*outputs))
        for _ in range(round(10 * scale.rate))
    ]

    def figures(from_the_beginning):
        started = time.perf_counter()
        trial = trial_of(sizer, math.inf if from_the_beginning else None)
        return {
            "mean TPOT ms": trial.tpot_ms_mean,
            "mean cache in use %": 100 * trial.cache_usage_mean,
            "peak cache in use %": 100 * trial.cache_usage_peak,
            "seconds taken": time.perf_counter() - started,
        }

    with sizer_for(server, folder, scale, requests, window=8) as sizer:
        yield {"warm start": lambda: figures(False), "from the beginning": lambda: figures(True)}


@contextlib.contextmanager
def peer(server, folder, scale):
    names = "mean TPOT ms", "mean gap ms", "median gap ms", "p99 gap ms", "mean wait ms"
    requests = steady(scale.rate, 8, 512, scale.output_len)

    def by_kvfill():
        trial = trial_of(sizer, math.inf)
        gaps = trial.gap_ms
        values = trial.request_tpot_ms.mean, gaps.mean, gaps.p50, gaps.p99, trial.wait_ms.mean
        return dict(zip(names, values, strict=True))

    def by_vllm():
        server.bench(
            *("--dataset-name", "random", "--num-prompts", len(requests), "--ignore-eos"),
            *("--random-input-len", 512, "--random-output-len", scale.output_len),
            *("--request-rate", scale.rate, "--burstiness", "inf"),
            *("--save-result", "--result-dir", folder, "--result-filename", "vllm.json"),
        )
        saved = json.loads((folder / "vllm.json").read_text())
        keys = "mean_tpot_ms", "mean_itl_ms", "median_itl_ms", "p99_itl_ms", "mean_ttft_ms"
        return {name: saved[key] for name, key in zip(names, keys, strict=True)}

    with sizer_for(server, folder, scale, requests, window=60) as sizer:
        yield {"`kvfill size`": by_kvfill, "`vllm bench serve`": by_vllm}


def on_the_clock(slower=1.0):
    from tests.support.known_clock import flags_with

    device = flags_with(step_ms=10 * slower, ms_per_request=0.3 * slower)
    return [*SMOLLM_FLAGS, *device, "--max-num-seqs", 256, "--num-gpu-blocks-override", 4000]


def given_pool(url, trace, window, rounds):
    """Each run's result and seconds."""
    config, runs = SizeConfig(url=url, prompts=trace, max_tpot_ms=20, replicas=2, window=window), []
    for _ in range(rounds):
        started = time.perf_counter()
        runs.append((size(config), time.perf_counter() - started))
    return runs


def planted_change(rounds, window, folder):
    """Both servers run at once, each with a client of its own."""
    draw = random.Random(0)
    requests = [
        (draw.uniform(0, 300), draw.randint(200, 1200), draw.randint(40, 200)) for _ in range(2400)
    ]
    trace = write_trace(folder / "trace.jsonl", requests)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as clients:
        urls = []
        for slower in (1, 1.03):
            (own := folder / str(slower)).mkdir()
            server = serving(SMOLLM, {"strategy": "random"}, own, *on_the_clock(slower))
            urls.append(stack.enter_context(server).url)
        runs = [clients.submit(given_pool, url, trace, window, rounds) for url in urls]
        (usual, seconds), (slower, _) = (zip(*each.result(), strict=True) for each in runs)
    pairs = {
        "the same server": [*itertools.combinations(usual, 2), *itertools.combinations(slower, 2)],
        "steps 3% longer": list(itertools.product(usual, slower)),
    }
    print_headings("pairs of runs", "called measurable", "change: median (least to most)")
    for name, results in pairs.items():
        changes = [diff(*pair).sizing.tpot_change for pair in results]
        least, median, most = np.quantile([each.estimate for each in changes], [0, 0.5, 1])
        called = f"{sum(each.measurable for each in changes)} of {len(changes)}"
        print_row(name, called, f"{median:+.1%} ({least:+.1%} to {most:+.1%})")
    print(f"\nA run took {statistics.median(seconds):.0f} s, and at most {max(seconds):.0f}.")


def measure(compared, rounds, known_clock, folder):
    flags, scale = (on_the_clock(), ON_THE_CLOCK) if known_clock else (SMOLLM_FLAGS, ON_A_CPU)
    with (
        serving(SMOLLM, {"strategy": "random"}, folder, *flags) as server,
        compared(server, folder, scale) as ways,
    ):
        runs = {name: [] for name in ways}
        for index in range(rounds):
            for name in list(ways)[:: -1 if index % 2 else 1]:
                runs[name].append(ways[name]())
        return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", choices=["warm", "peer", "change"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--known-clock", action="store_true")
    parser.add_argument("--window", type=float, default=60, help="of `change`")
    args = parser.parse_args()
    if args.against == "change":
        with tempfile.TemporaryDirectory() as folder:
            return planted_change(args.rounds, args.window, Path(folder))
    compared = {"warm": warm, "peer": peer}[args.against]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        runs = measure(compared, args.rounds, args.known_clock, Path(folder))
    print_headings("median (least to most)", *runs, "difference", "its 95% interval")
    for figure in next(iter(runs.values()))[0]:
        values = [[run[figure] for run in each] for each in runs.values()]
        change = paired_change(*values[::-1])
        cells = (f"{statistics.median(v):.1f} ({min(v):.1f} to {max(v):.1f})" for v in values)
        print_row(
            figure, *cells, f"{change.estimate:+.1%}", f"{change.low:+.1%} to {change.high:+.1%}"
        )
    return None


if __name__ == "__main__":
    main()
