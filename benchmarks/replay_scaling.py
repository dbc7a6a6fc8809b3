"""How replay's time and memory grow with the recording, in bytes and in prompts."""

import tempfile
import time
from pathlib import Path

import torch

from benchmarks import fillers
from benchmarks.measuring import median_seconds, print_headings, print_row, with_peak_mib
from benchmarks.workloads import SHAPES, Shape, Workload
from kvfill.core.config import build_strategy
from kvfill.core.writer.writer import HOST, proven_kernel
from kvfill.plugins import Request

TINY_PAGES = Shape(2, 16, 1, 32, 32)
CASES = [
    (SHAPES["llama-3-8b"], 1, 256),
    (SHAPES["llama-3-8b"], 1, 2560),
    (TINY_PAGES, 1000, 16),
    (TINY_PAGES, 10_000, 160),
]


def measure(workload, folder):
    started = time.perf_counter()
    fillers.record(workload, folder)
    writing = time.perf_counter() - started
    choice = {"name": "replay", "path": str(folder)}

    def start_and_step():
        started = time.perf_counter()
        step, _ = fillers.start(workload, choice)
        starting = time.perf_counter() - started
        step()
        return step, starting

    (step, starting), memory = with_peak_mib(start_and_step, HOST)
    strategy = build_strategy(choice)
    strategy.start_scheduler()
    # One token short of a recorded prompt, which is the slower kind of match.
    prefix = fillers.prompts_of(workload)[-1][:-1]
    steps = {
        "step": step,
        "find": lambda: [strategy.offer(Request(prompt=prefix)) for _ in range(100)],
    }
    seconds = median_seconds(steps, 5, HOST)
    times = writing, starting, seconds["step"] * 1e3, seconds["find"] * 1e4
    return [*(f"{each:.1f}" for each in times), f"{memory:.0f}"]


def main():
    torch.set_num_threads(1)
    proven_kernel(HOST)
    print_headings("prompts", "MiB", "write s", "start-up s", "fill ms", "look-up µs", "extra MiB")
    for shape, prompts, mib in CASES:
        workload = Workload(shape, prompts, mib, "LBHNC", HOST)
        with tempfile.TemporaryDirectory() as folder:
            print_row(prompts, workload.num_bytes >> 20, *measure(workload, Path(folder)))


if __name__ == "__main__":
    main()
