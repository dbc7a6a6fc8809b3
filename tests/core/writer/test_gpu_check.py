"""`make gpu-check`, rehearsed. This is also where the Triton kernel runs without a GPU."""

import os
import re
import subprocess
import sys
from collections import Counter

from tests.support.processes import ROOT

WITH_ONLY_ITS_NEEDS = """
import sys
sys.modules.update(dict.fromkeys(["vllm", "pydantic", "hypothesis", "rich", "yaml", "jinja2"]))
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
from benchmarks import gpu_check
"""


def rehearse(preparation=""):
    """The finished process, and the table as a dict."""
    done = subprocess.run(
        [sys.executable, "-c", f"{WITH_ONLY_ITS_NEEDS}{preparation}\ngpu_check.main()"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    return done, dict(re.findall(r"^\| (.*) \| (.*) \|$", done.stdout, re.M)[1:])


def test_the_kernel_is_right_under_the_interpreter_and_nothing_counts_as_passed():
    done, table = rehearse()
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert Counter(table.values()) == {
        "rehearsed under Triton's interpreter": 4,
        "not run: there is no CUDA device": 5 + 12,
    }


def test_a_wrong_kernel_and_a_broken_benchmark_fail_their_rows_and_the_command():
    done, table = rehearse("""
from kvfill.core.writer import gpu_kernel
gpu_kernel.write = lambda transfers: None
gpu_check.writer_only.start = None
""")
    assert done.returncode == 1
    assert table["the kernel writes past 4 gib"] == table["speed of replay on mla"] == "FAILED"
    assert Counter(table.values())["FAILED"] == 4 + 12
    assert "AssertionError" in done.stderr
