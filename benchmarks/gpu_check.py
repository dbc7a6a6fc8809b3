"""The writer's tests and its speed on a GPU, in one table. Needs torch, Triton, numba and pytest.

Without a GPU it rehearses what it can under Triton's interpreter.
"""

import contextlib
import io
import itertools
import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from benchmarks import writer_only
from benchmarks.measuring import median_seconds, print_headings, print_row
from benchmarks.workloads import SHAPES, Workload

TESTS = Path(__file__).parents[1] / "tests/core/writer/test_device.py"
NOT_RUN = "not run: there is no CUDA device"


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


def run_tests(on_gpu):
    """Print a row for each test. Returns pytest's account of what failed, if anything did."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    outcomes = Outcomes("passed" if on_gpu else "rehearsed under Triton's interpreter")
    # The project's conftest.py needs all of kvfill's dependencies.
    arguments = [str(TESTS), "--noconftest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    with contextlib.redirect_stdout(io.StringIO()) as account:
        code = pytest.main(arguments, plugins=[outcomes])
    for check, result in outcomes.by_check.items():
        print_row(check, result)
    return [account.getvalue()] if code else []


def speed_of(shape, strategy, device):
    mib, requests = (1024, 64) if device.type == "cuda" else (4, 2)
    workload = Workload(SHAPES[shape], requests, mib, "LBHNC", device)
    plain = workload.memory.view(-1)[: workload.num_bytes]
    if strategy == "replay":
        source = torch.ones(len(plain), dtype=torch.uint8, pin_memory=plain.is_cuda)
        plain_write = partial(plain.copy_, source)
    else:
        plain_write = partial(plain.view(torch.int64).fill_, 1)
    steps = {"ours": writer_only.start(workload, strategy)[0], "plain": plain_write}
    seconds = median_seconds(steps, 5, device)
    ours, limit = (workload.num_bytes / seconds[name] / 1e9 for name in steps)
    return f"{ours:.1f} GB/s, against {limit:.1f} for a plain write"


def run_benchmark(device):
    """Print a row for each kind of page and strategy. Returns the errors."""
    errors = []
    for shape, strategy in itertools.product(SHAPES, ("constant", "random", "replay")):
        check = f"speed of {strategy} on {shape}"
        try:
            speed = speed_of(shape, strategy, device)
        except Exception as error:
            errors.append(f"{check}: {error!r}")
            print_row(check, "FAILED")
        else:
            # A rehearsal times the CPU's kernel, which says nothing of a GPU.
            print_row(check, speed if device.type == "cuda" else NOT_RUN)
    return errors


def main():
    on_gpu = torch.cuda.is_available()
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "1"
    device = torch.device("cuda:0" if on_gpu else "cpu")
    name = torch.cuda.get_device_name(device) if on_gpu else "No GPU, so this is only a rehearsal"
    print(f"{name}: torch {torch.__version__}, numba {version('numba')}\n")
    print_headings("check", "result")
    failures = run_tests(on_gpu) + run_benchmark(device)
    if failures:
        sys.exit("\n" + "\n".join(failures))


if __name__ == "__main__":
    main()
