"""How the time and memory of replay and of `kvfill convert` grow, in bytes and in prompts."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import fillers
from benchmarks.measuring import (
    median_seconds,
    print_headings,
    print_row,
    with_peak_mib,
    with_sampled_peak_mib,
)
from benchmarks.workloads import SHAPES, Shape, Workload
from kvfill.core.config import build_strategy
from kvfill.core.recording.convert import Conversion
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.writer.bus import HOST
from kvfill.core.writer.trials import proven_kernel
from kvfill.plugins import Request

TINY_PAGES = Shape(2, 16, 2, 16, 16)
# Each case, and then the same at ten times the size.
CASES = {
    "bytes": [(SHAPES["llama-3-8b"], 1, 128), (SHAPES["llama-3-8b"], 1, 1280)],
    "prompts": [(TINY_PAGES, 1024, 16), (TINY_PAGES, 10_240, 160)],
}


def timed(action):
    started = time.perf_counter()
    return action(), time.perf_counter() - started


def alone(function, *arguments):
    """In a process of its own, so that it reuses no memory that something else has freed."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()


def measure(case):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "recording")
        sizes = alone(record, case, folder)
        return [*sizes, *alone(replay, case, folder), *alone(convert, folder)]


def record(case, folder):
    workload = Workload(*case, "LBHNC", HOST)
    fillers.record(workload, folder)
    return case[1], workload.num_bytes >> 20


def replay(case, folder):
    proven_kernel(HOST)
    workload = Workload(*case, "LBHNC", HOST)
    choice = {"name": "replay", "path": str(folder)}

    def start_and_step():
        (step, _), starting = timed(lambda: fillers.start(workload, choice))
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
    return starting, seconds["step"] * 1e3, seconds["find"] * 1e4, memory


def convert(folder):
    def to_two_ranks_and_blocks_of_32():
        return timed(
            lambda: Conversion(RecordingReader(folder), 2, 32).write(folder.with_name("out"))
        )

    (_, seconds), memory = with_sampled_peak_mib(to_two_ranks_and_blocks_of_32)
    return seconds, memory


def main():
    print_headings(
        *("ten times the", "prompts", "MiB", "start-up s", "fill ms", "look-up µs", "replay MiB"),
        *("convert s", "convert MiB"),
    )
    for name, cases in CASES.items():
        rows = []
        for case in cases:
            rows.append(measure(case))
            print_row(name, *rows[-1][:2], *(f"{value:.1f}" for value in rows[-1][2:]))
        print_row("ratio", *(f"{b / a:.1f}x" if a else "-" for a, b in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
