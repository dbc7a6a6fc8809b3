"""A recording's files change under a running engine."""

import os
import subprocess
import sys

import pytest

from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.replay import watch
from kvfill.errors import KVFillError
from tests.support.replays import assert_holds, receipt_of, replay_on_rig
from tests.support.rig import Rig
from tests.support.tokens import prompt_of

PROMPT, OTHER = prompt_of(100), prompt_of(100, 1)


@pytest.fixture
def rig(tmp_path):
    return Rig(extra=replay_on_rig(tmp_path, prompts=[PROMPT, OTHER]), max_num_seqs=1)


@pytest.fixture
def path(rig, tmp_path):
    return tmp_path / RecordingReader(tmp_path).manifest.prompts[0].files[0].path


def overwrite_and_keep_the_time(path):
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace(path):
    path.with_suffix(".new").write_bytes(path.read_bytes())
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    "change", [overwrite_and_keep_the_time, lambda path: os.truncate(path, 0), os.unlink, replace]
)
def test_a_changed_prompt_is_prefilled_counted_and_named(change, rig, path, log):
    assert receipt_of(rig, rig.add(PROMPT)) == ("exact", 99, 0)
    rig.add(OTHER)
    waiting = rig.add(PROMPT)  # It was offered the recording before the change.
    rig.step()
    change(path)
    for request in (waiting, rig.add(PROMPT)):
        assert receipt_of(rig, request) == (None, 0, 99)
        assert rig.receipts[request.request_id]["not_filled"] == "recording_changed"
    assert rig.metrics["requests_not_filled:recording_changed"] == 2
    assert sum(f"{path} has changed" in line for line in log) == 1
    assert receipt_of(rig, rig.add(OTHER)) == ("exact", 99, 0)
    assert {receipt_of(rig, rig.add(200))[0] for _ in range(8)} == {"tiled"}


def test_a_writer_waits_from_the_check_until_the_workers_have_written(rig, path):
    request = rig.add(PROMPT)
    output = rig.scheduler.schedule()
    truncate = f"print(flush=True); open({str(path)!r}, 'w')"
    with subprocess.Popen([sys.executable, "-c", truncate], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            writer.wait(0.5)
        rig.finish_step(rig.load(output))
        assert_holds(rig, request, range(7), prompt=PROMPT)
        rig.step()
        assert writer.wait(20) == 0
    assert receipt_of(rig, request) == ("exact", 99, 0)
    assert receipt_of(rig, rig.add(PROMPT))[0] is None


def test_a_file_that_is_open_for_writing_counts_as_changed(rig, path):
    with path.open("r+b"):
        assert receipt_of(rig, rig.add(PROMPT))[0] is None


def test_no_descriptor_outlives_its_request(rig):
    before = len(os.listdir("/proc/self/fd"))
    first, *_ = [rig.add(PROMPT, max_tokens=3) for _ in range(4)]
    rig.start_step()
    assert len(os.listdir("/proc/self/fd")) == before + 1
    rig.abort(first)
    rig.run()
    assert len(os.listdir("/proc/self/fd")) == before


def test_with_no_lease_a_late_change_stops_the_worker_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_lease", lambda descriptor: False)
    rig = Rig(extra=replay_on_rig(tmp_path, prompts=[PROMPT]))
    rig.add(PROMPT)
    output = rig.scheduler.schedule()
    (path,) = tmp_path.glob("pages/*")
    os.truncate(path, 0)
    with pytest.raises(KVFillError, match=f"{path.name} has changed"):
        rig.load(output)
    rig.assert_wrote({})
