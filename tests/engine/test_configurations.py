"""Several configurations on a real engine."""

import fcntl
import re
import shlex
import signal
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import pytest

from kvfill.measure import load
from kvfill.measure.engines.serve_flags import parse_serve_flags
from tests.engine.test_measure_endings import at_progress, with_temporary_folder
from tests.support.engines import NGRAM, flags_for
from tests.support.processes import kvfill

pytestmark = pytest.mark.engine

CONFIGS = f"""
one: --max-num-seqs 1
cramped: --max-model-len 4096 --kv-cache-memory-bytes 1M
many: --max-num-seqs 16
ngram: {{max-num-seqs: 2, speculative-config: {NGRAM}}}
"""


def test_four_are_ranked_though_one_cannot_start_and_a_killed_run_resumes(tiny, tmp_path):
    (tmp_path / "configs.yaml").write_text(CONFIGS)
    out = tmp_path / "out"
    command = [
        *("bench", tiny("llama"), "--configs", tmp_path / "configs.yaml", "--out", out),
        *("--context", "64", "--max-tpot-ms", "1e6", "--output-len", "16", "--strategy", "random"),
        *flags_for("llama"),
    ]
    kill = partial(at_progress, "context 64, batch 1, run 2", kill_once_there_is, out / "one.json")
    with pytest.raises(BrokenProcessPool):
        kvfill(*command, before=partial(with_temporary_folder, tmp_path, kill))
    first = (out / "one.json").read_text()
    with (out / "starts/.lock").open() as lock:  # A test's forked job holds it until it has ended.
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert sorted(path.name for path in out.glob("*.*")) == [
        *("cramped.error.txt", "one.json", "report.html")
    ]

    done = kvfill(*command, before=partial(with_temporary_folder, tmp_path, dict))
    assert done.code == 0, done.err
    assert re.findall(r"Measuring (\w+)", done.err) == ["cramped", "many", "ngram"]
    assert (out / "one.json").read_text() == first
    largest = {path.stem: load(path).max_batch[0].batch for path in out.glob("*.json")}
    assert largest == {"one": 1, "many": 16, "ngram": 2}
    assert (
        "cramped is left out, because it failed: the engine failed to start: To serve" in done.out
    )
    ranked = re.findall(r"^64 +\d(?: \(tie\))? +(\w+)", done.out, re.M)
    assert sorted(ranked) == ["many", "ngram", "one"]
    *_, heading, line = done.out.splitlines()
    _, _, model, *flags = shlex.split(line)
    assert heading == f"To serve {ranked[0]}:"
    assert parse_serve_flags(model, flags).engine.max_num_seqs == largest[ranked[0]]


def kill_once_there_is(path: Path):
    if path.exists():
        signal.raise_signal(signal.SIGKILL)
