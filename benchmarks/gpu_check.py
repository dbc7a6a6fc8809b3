"""The fill's tests and its speed on a GPU, in one table. Needs torch, Triton, numba and pytest.

Without a GPU it rehearses what it can under Triton's interpreter.
"""

import contextlib
import io
import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from benchmarks import writer_only
from benchmarks.measuring import median_seconds, print_headings, print_row
from benchmarks.workloads import SHAPES, Workload

TESTS = Path(__file__).parents[1] / "tests"
NOT_RUN = "not run: there is no CUDA device"
ENGINE_CHECKS = {
    "replay and stitching in an engine with cuda graphs": "engine/test_cuda_graphs.py",
    "a server's own starter, and a sparse model under each fill": "engine/test_real_on_a_gpu.py",
}
STRATEGIES_NEED = ("pydantic", "pluggy")
STITCHED_TOKENS = 1024
LLAMA = "llama-3-8b"


class Case(NamedTuple):
    fill: str
    shape: str
    requests: int

    def __str__(self):
        return f"speed of {self.fill} on {self.shape}, {self.requests} at once"


# For each fill: the MiB of a step, its limit, and the share of that to reach on Llama's pages.
FILLS = {
    "constant": (4096, "a plain write", 0.6),
    "random": (4096, "a plain write", 0.6),
    "pinned replay": (2048, "a copy from pinned memory", 0.7),
    "staged replay": (2048, "a copy from pinned memory", None),
    "stitching": (None, "a copy on the device", None),
}
STITCHING_GOAL_MS = 100  # for 256 requests
CASES = [Case(fill, LLAMA, requests) for fill in FILLS for requests in (1, 256)]
CASES += [
    Case(fill, shape, 64)
    for shape in SHAPES
    for fill in ("random", "pinned replay", "stitching")
    if shape != LLAMA
]


class Outcomes:
    """A pytest plugin that keeps one result for each test, the worst of its phases."""

    def __init__(self, passed):
        self._passed = passed
        self.by_check = {}

    def pytest_runtest_logreport(self, report):
        check = report.head_line.removeprefix("test_").replace("_", " ")
        if report.failed:
            self.by_check[check] = "FAILED"
        elif report.skipped:
            self.by_check[check] = NOT_RUN
        elif report.when == "call":
            self.by_check[check] = self._passed


def run_tests(file, on_gpu):
    """Print a row for each test. Returns pytest's account of what failed, if anything did."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    outcomes = Outcomes("passed" if on_gpu else "rehearsed under Triton's interpreter")
    # The project's conftest.py needs all of kvfill's dependencies.
    arguments = [str(TESTS / file), "--noconftest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    with contextlib.redirect_stdout(io.StringIO()) as account:
        code = pytest.main([*arguments, "-p", "tests.support.fixtures"], plugins=[outcomes])
    for check, result in outcomes.by_check.items():
        print_row(check, result)
    return [account.getvalue()] if code else []


def run_engines(check, file, on_gpu):
    try:
        version("vllm"), version("kvfill")
    except PackageNotFoundError as error:
        print_row(check, f"not run: {error.name} is not installed")
        return []
    if not on_gpu:
        print_row(check, NOT_RUN)
        return []
    return run_tests(file, on_gpu)


def workload_for(case, device):
    """With fewer layers where the cache, of twice the step's size, would not fit."""
    shape, (mib, _, _) = SHAPES[case.shape], FILLS[case.fill]
    if device.type != "cuda":
        return Workload(replace(shape, layers=1), min(case.requests, 2), 1, "LBHNC", device)
    torch.cuda.empty_cache()
    mib = mib or shape.mib_for(STITCHED_TOKENS) * case.requests
    fits = min(1, (torch.cuda.mem_get_info(device)[0] / 2**20 - 2048) / (2 * mib))
    layers = max(1, int(shape.layers * fits))
    mib *= layers / shape.layers
    return Workload(replace(shape, layers=layers), case.requests, mib, "LBHNC", device)


def whole_fill(case, workload, scratch):
    """From a step's plan on, with the device's memory as vLLM leaves it by default."""
    from benchmarks import fillers
    from kvfill.core.fill.replay.spare import SpareResources

    choice = {"name": "kvfill.strategies.replay:Replay", "path": str(scratch), "verify": False}
    if case.fill == "stitching":
        fillers.record_passages(workload, scratch)
        choice["on_miss"] = "stitch"
    elif case.fill.endswith("replay"):
        fillers.record(workload, scratch)
        choice |= {"pinned_mib": 0} if case.fill == "staged replay" else {}
    else:
        choice = f"kvfill.strategies.{case.fill}:{case.fill.title()}"
    return fillers.start(workload, choice, SpareResources(unbudgeted_share=0))[0]


def limit_for(case, workload):
    plain, other = workload.memory.view(-1).split(workload.num_bytes)[:2]
    if case.fill in ("constant", "random"):
        return partial(plain.view(torch.int64).fill_, 1)
    if case.fill.endswith("replay"):
        other = torch.ones(len(plain), dtype=torch.uint8, pin_memory=plain.is_cuda)
    return partial(plain.copy_, other)


def speed_of(case, device):
    lacking = [name for name in STRATEGIES_NEED if not find_spec(name)]
    if lacking and case.fill in ("staged replay", "stitching"):
        return f"not run: {lacking[0]} is not installed"
    workload = workload_for(case, device)
    with tempfile.TemporaryDirectory() as scratch:
        if lacking:
            step = writer_only.start(workload, case.fill.split()[-1])[0]
        else:
            step = whole_fill(case, workload, Path(scratch))
        seconds = median_seconds({"ours": step, "limit": limit_for(case, workload)}, 5, device)
    said = verdict(case, workload, seconds["ours"], seconds["limit"])
    # A rehearsal times the CPU's kernel, which says nothing of a GPU.
    return NOT_RUN if device.type != "cuda" else f"the writer alone: {said}" if lacking else said


def verdict(case, workload, seconds, limit_seconds):
    _, limit, goal = FILLS[case.fill]
    ms, share = seconds * 1000, limit_seconds / seconds
    said = f"{ms:.1f} ms, {workload.num_bytes / seconds / 1e9:.0f} GB/s, {share:.2f} of {limit}"
    if workload.shape != SHAPES[case.shape]:
        return f"{said}, with only {workload.shape.layers} layers"
    if case == ("stitching", LLAMA, 256):
        met = ms <= STITCHING_GOAL_MS
        return f"{said}; the goal of {STITCHING_GOAL_MS} ms is {'met' if met else 'MISSED'}"
    if goal and case.shape == LLAMA:
        return f"{said}; the goal of {goal} is {'met' if share >= goal else 'MISSED'}"
    return said


def run_benchmark(device):
    """Print a row for each case. Returns the errors."""
    torch.set_num_threads(1)  # as in vLLM's GPU worker
    errors = []
    for case in CASES:
        try:
            print_row(case, speed_of(case, device))
        except Exception as error:
            errors.append(f"{case}: {error!r}")
            print_row(case, "FAILED")
    return errors


def main():
    on_gpu = torch.cuda.is_available()
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "1"
    device = torch.device("cuda:0" if on_gpu else "cpu")
    name = torch.cuda.get_device_name(device) if on_gpu else "No GPU, so this is only a rehearsal"
    print(f"{name}: torch {torch.__version__}, numba {version('numba')}\n")
    print_headings("check", "result")
    failures = []
    # First, while this process holds none of the device's memory.
    for check, file in ENGINE_CHECKS.items():
        failures += run_engines(check, file, on_gpu)
    failures += run_tests("core/writer/test_device.py", on_gpu) + run_benchmark(device)
    if failures:
        sys.exit("\n" + "\n".join(failures))


if __name__ == "__main__":
    main()
