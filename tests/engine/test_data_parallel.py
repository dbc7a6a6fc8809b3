"""`kvfill bench --data-parallel-size`, which starts a server of its own."""

import json
import os
import signal
from functools import partial

import psutil
import pytest

from kvfill.measure import load
from tests.support.engines import flags_for
from tests.support.processes import kvfill

pytestmark = pytest.mark.engine

FLAGS = flags_for("llama", "-dp", "2", "--api-server-count", "1", "--max-num-seqs", "2")
TIMING = ["--output-len", "8", "--repeats", "1"]


def watch(folder, stop_at=None):
    """Notes the command's processes at each progress, and may terminate it at one."""
    from kvfill.cli.console import Screen

    show = Screen.show

    def noting(self, progress):
        with (folder / "pids").open("a") as file:
            print(*(child.pid for child in psutil.Process().children(True)), file=file)
        if progress.message == stop_at:
            signal.raise_signal(signal.SIGTERM)
        show(self, progress)

    Screen.show = noting
    os.environ["TMPDIR"] = str(folder)


def assert_nothing_is_left(folder):
    pids = set(map(int, (folder / "pids").read_text().split()))
    assert len(pids) >= 4
    assert not any(map(psutil.pid_exists, pids))
    assert list(folder.glob("kvfill-*")) == []


@pytest.mark.both_engines
@pytest.mark.slow
def test_two_ranks_decode_a_trace_with_no_prefill(tiny, tmp_path):
    trace = [{"input_length": length, "output_length": 21} for length in (90, 190)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, trace)))
    done = kvfill(
        *("bench", tiny("llama"), *FLAGS, *TIMING, "--prompts", tmp_path / "t.jsonl"),
        *("--strategy", "tests.support.worried:Worried", "--json", tmp_path / "r.json"),
        *("--batch", "4,5", "--max-tpot-ms", "1e6", "--stream-interval", "8"),
        before=partial(watch, tmp_path),
    )
    assert done.code == 0, done.err
    assert_nothing_is_left(tmp_path)
    result = load(tmp_path / "r.json")
    for point in result.points:
        assert (point.context, point.fidelity, point.prefilled_tokens) == (150, "synthetic", 0)
    assert [(found.batch, found.limited_by) for found in result.max_batch] == [
        (4, "--max-num-seqs")
    ]
    assert {"from rank 0", "from the scheduler"} <= set(result.warnings)
    assert not any("between the ranks" in warning for warning in result.warnings)
    described = result.provenance
    assert (described.devices, described.data_parallel_size, described.url) == (2, 2, None)
    assert described.attention_backend
