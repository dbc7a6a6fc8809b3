"""However a command ends, what it measured is kept."""

import os
import signal
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import pytest

from kvfill.measure import load
from tests.support.engines import flags_for, write_prompts
from tests.support.processes import kvfill
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine

FLAGS = [*flags_for("llama"), "--output-len", "8"]


def at_progress(message, action, *args):
    """Acts as the command comes to show this message, and just before it does."""
    from kvfill.cli.console import Screen

    # A background job inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    show = Screen.show

    def acting(self, progress):
        if progress.message == message:
            action(*args)
        show(self, progress)

    Screen.show = acting


def bench(tiny, folder, before):
    files = ["--json", folder / "r.json", "--csv", folder / "r.csv"]
    return kvfill("bench", tiny("llama"), "--batch", "1,2", *FLAGS, *files, before=before)


def stop_in_the_second_point(number):
    return partial(at_progress, "context 1024, batch 2, run 2", signal.raise_signal, number)


def assert_kept(folder, batches, complete=False):
    assert sorted(path.name for path in folder.iterdir()) == ["r.csv", "r.json"]
    for result in map(load, folder.iterdir()):
        assert ([point.batch for point in result.points], result.complete) == (batches, complete)


def test_ctrl_c_keeps_and_shows_the_finished_points(tiny, tmp_path):
    done = bench(tiny, tmp_path, stop_in_the_second_point(signal.SIGINT))
    assert done.code == 130
    assert done.out.splitlines()[1].split()[:2] == ["1024", "1"]
    assert "not complete" in done.out
    assert_kept(tmp_path, [1])


def test_sigkill_keeps_them_too(tiny, tmp_path, tmp_path_factory):
    stop = stop_in_the_second_point(signal.SIGKILL)
    with pytest.raises(BrokenProcessPool):
        bench(tiny, tmp_path, partial(with_temporary_folder, tmp_path_factory.mktemp("tmp"), stop))
    assert_kept(tmp_path, [1])


def with_temporary_folder(folder, then):
    tempfile.tempdir = str(folder)
    then()


def close_the_reader_of_stdout():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)
    sys.stdout = os.fdopen(1, "w", closefd=False)


def test_a_closed_stdout_loses_no_file(tiny, tmp_path):
    with pytest.raises(SystemExit, match=r"^1$"):
        bench(tiny, tmp_path, close_the_reader_of_stdout)
    assert_kept(tmp_path, [1, 2], complete=True)


def terminate_beside_a_recording(folder):
    assert list(folder.glob("kvfill-*/manifest.json"))
    signal.raise_signal(signal.SIGTERM)


def test_sigterm_keeps_a_comparisons_rounds_and_removes_its_recording(tiny, tmp_path):
    prompts = write_prompts(tmp_path / "p.jsonl", [prompt_of(40)])
    (scratch := tmp_path / "tmp").mkdir()
    stop = partial(at_progress, "prefill, run 3/5", terminate_beside_a_recording, scratch)
    done = kvfill(
        *("compare", tiny("llama"), "--prompts", prompts, "--strategy", "replay", *FLAGS),
        *("--json", tmp_path / "r.json"),
        before=partial(with_temporary_folder, scratch, stop),
    )
    assert (done.code, list(scratch.glob("kvfill-*"))) == (143, [])
    result = load(tmp_path / "r.json")
    assert (result.complete, result.provenance.repeats) == (False, 2)
    assert len(result.runs["replay"].repeat_tpot_ms) == 2
