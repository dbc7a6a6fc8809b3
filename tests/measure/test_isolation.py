"""The process that the public calls run their engine in."""

import os
import sys
from pathlib import Path

import pytest

from kvfill.measure import BenchConfig, KVFillError
from kvfill.measure.engines.process.isolation import run_isolated
from kvfill.measure.progress import ignore
from tests.support.jobs import job


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("verbose", [False, True])
def test_a_job_answers_from_another_process_and_leaves_nothing(verbose, logs, capfd):
    seen = []
    assert run_isolated(job, BenchConfig(verbose=verbose), seen.append).total == 2
    assert not Path(f"/proc/{seen[0].message}").exists()
    assert ("noise" in capfd.readouterr().out, list(logs.iterdir())) == (verbose, [])


def test_a_users_mistake_is_raised_as_it_is(logs):
    with pytest.raises(KVFillError, match=r"^a bad config$"):
        run_isolated(job, BenchConfig(model="refuses"), ignore)
    assert not list(logs.iterdir())


@pytest.mark.parametrize(("model", "cause"), [("dies", "killed by signal 9"), ("fails", "failed")])
def test_a_failed_engines_log_is_kept_and_named(model, cause, logs):
    with pytest.raises(KVFillError, match=cause) as caught:
        run_isolated(job, BenchConfig(model=model), ignore)
    (log,) = logs.iterdir()
    assert str(log) in str(caught.value)
    assert "noise from the engine" in log.read_text()


def test_an_interrupt_in_the_caller_stops_the_child():
    pids = []

    def interrupt(progress):
        pids.append(int(progress.message))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_isolated(job, BenchConfig(model="hangs"), interrupt)
    with pytest.raises(ProcessLookupError):
        os.kill(pids[0], 0)


def test_a_job_finds_the_programs_beside_its_python_as_if_that_were_activated(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    seen = []
    run_isolated(job, BenchConfig(model="looks for ninja"), seen.append)
    assert Path(seen[1].message) == Path(sys.executable).with_name("ninja")


@pytest.mark.parametrize("model", ["refuses", "dies"])
def test_on_an_untested_vllm_any_failure_says_so(model):
    with pytest.raises(KVFillError, match=r"\. vLLM 9\.1 is newer than"):
        run_isolated(job, BenchConfig(model=model, engine_flags=["untested"]), ignore)
