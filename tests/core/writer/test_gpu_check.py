"""`make gpu-check`, rehearsed. This is also where the Triton kernels run without a GPU."""

import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.gpu_check import Case, verdict
from benchmarks.workloads import SHAPES
from tests.support.processes import ROOT

UNINSTALLED = """
import sys
sys.modules.update(dict.fromkeys(["vllm", "hypothesis", "rich", "yaml", "jinja2", *{lacking}]))
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
from benchmarks import gpu_check
{preparation}
gpu_check.main()
"""


def rehearse(lacking=(), preparation=""):
    """The finished process, and the table as a dict."""
    done = subprocess.run(
        [sys.executable, "-c", UNINSTALLED.format(lacking=lacking, preparation=preparation)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    return done, dict(re.findall(r"^\| (.*) \| (.*) \|$", done.stdout, re.M)[1:])


def test_the_kernels_are_right_under_the_interpreter_and_nothing_counts_as_passed():
    done, table = rehearse()
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert Counter(table.values()) == {
        "rehearsed under Triton's interpreter": 6,
        "not run: there is no CUDA device": 2 + 4 + 19,
    }
    fills = "pinned replay", "staged replay", "stitching"
    assert {f"speed of {f} on llama-3-8b, {n} at once" for f in fills for n in (1, 256)} < set(
        table
    )


def test_wrong_kernels_and_a_broken_benchmark_fail_their_rows_and_the_command():
    broken = """
from kvfill.core.writer import gpu_kernel, gpu_moves
gpu_kernel.write = gpu_moves.move = lambda work: None
gpu_check.writer_only._from_pinned_memory = None
"""
    done, table = rehearse(["pydantic"], broken)
    assert done.returncode == 1
    assert table["the kernels write past 4 gib"] == "FAILED"
    assert table["speed of pinned replay on mla, 64 at once"] == "FAILED"
    assert Counter(table.values())["FAILED"] == 6 + 5
    assert Counter(table.values())["not run: pydantic is not installed"] == 7
    assert "AssertionError" in done.stderr


@pytest.mark.parametrize(
    ("fill", "ms", "layers", "ending"),
    [
        ("stitching", 99, 32, "0.51 of a copy on the device; the goal of 100 ms is met"),
        ("stitching", 101, 32, "the goal of 100 ms is MISSED"),
        ("stitching", 99, 8, "with only 8 layers"),
        ("pinned replay", 70, 32, "0.71 of a copy from pinned memory; the goal of 0.7 is met"),
        ("random", 100, 32, "0.50 of a plain write; the goal of 0.6 is MISSED"),
    ],
)
def test_a_speed_stands_beside_its_limit_and_its_goal(fill, ms, layers, ending):
    shape = replace(SHAPES["llama-3-8b"], layers=layers)
    workload = SimpleNamespace(shape=shape, num_bytes=1 << 30)
    assert verdict(Case(fill, "llama-3-8b", 256), workload, ms / 1000, 0.05).endswith(ending)
