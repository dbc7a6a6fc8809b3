"""`kvfill size` with a server of its own."""

import json
import os
import signal
import tempfile
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import psutil
import pytest

from kvfill.measure import load
from tests.support.engines import SHARE
from tests.support.pools import write_trace
from tests.support.processes import kvfill

pytestmark = pytest.mark.engine

BLOCK, BLOCKS, SHARED, OWN, OUTPUT = 32, 401, 3072, 32, 160
# With no word of prefix caching, so it is on, as in `vllm serve`.
FLAGS = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "64M"]
FLAGS += ["--block-size", BLOCK, "--num-gpu-blocks-override", BLOCKS, *SHARE]
REAL = json.dumps({"name": "real", "passages": 4, "passage_tokens": 48})


def as_the_second_trial_begins(action, folder):
    from kvfill.cli.console import Screen

    show = Screen.show

    def acting(self, progress):
        if progress.message.startswith("Trial 2"):
            children = psutil.Process().children(True)
            (folder / "pids.json").write_text(json.dumps([child.pid for child in children]))
            action()
        show(self, progress)

    Screen.show, tempfile.tempdir = acting, str(folder)


def size_until(action, strategy, tiny, folder):
    """Sixteen requests that share six blocks of 512 tokens. With no sharing, three would fit."""
    request = {"timestamp": 0, "input_length": SHARED + OWN, "output_length": OUTPUT}
    trace = [request | {"hash_ids": [*range(6), 100 + n]} for n in range(16)]
    return kvfill(
        *("size", tiny("llama"), *FLAGS, "--strategy", strategy, "--max-tpot-ms", 5000),
        *("--prompts", write_trace(folder / "t.jsonl", trace), "--json", folder / "r.json"),
        before=partial(as_the_second_trial_begins, action, folder),
    )


def assert_one_prefix_was_filled_and_the_trial_kept(folder, fidelity):
    result = load(folder / "r.json")
    (trial,) = result.trials
    assert (result.complete, trial.replicas, trial.passed) == (False, 1, True)
    assert (trial.peak_requests, trial.prefilled_tokens, trial.fidelity) == (16, 0, fidelity)
    own_tokens = round(trial.cache_usage_peak * (BLOCKS - 1)) * BLOCK - SHARED
    # The peak is worked out from the contexts, with the empty end of a block for each request.
    assert 16 * OWN <= own_tokens <= 16 * (OWN + OUTPUT + BLOCK)
    assert 0 < trial.fill_share < 1


def processes_left(folder, seconds=0):
    pids = json.loads((folder / "pids.json").read_text())
    assert len(pids) >= 4
    _, alive = psutil.wait_procs(map(psutil.Process, filter(psutil.pid_exists, pids)), seconds)
    return [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_real_kv_shares_a_prefix_and_ctrl_c_leaves_the_trial_and_no_process(tiny, tmp_path):
    done = size_until(partial(signal.raise_signal, signal.SIGINT), REAL, tiny, tmp_path)
    assert (done.code, processes_left(tmp_path)) == (130, []), done.err
    assert "The search is not complete" in done.out
    assert_one_prefix_was_filled_and_the_trial_kept(tmp_path, "stitched")


@pytest.mark.very_slow
def test_a_kill_leaves_the_trial_and_no_process(tiny, tmp_path):
    with pytest.raises(BrokenProcessPool):
        size_until(partial(signal.raise_signal, signal.SIGKILL), "random", tiny, tmp_path)
    assert processes_left(tmp_path, seconds=60) == []
    assert_one_prefix_was_filled_and_the_trial_kept(tmp_path, "synthetic")


def kill_the_engine_core():
    (core,) = (each for each in psutil.Process().children(True) if "EngineCore" in each.name())
    os.kill(core.pid, signal.SIGKILL)


@pytest.mark.very_slow
def test_a_server_that_dies_leaves_the_trial_and_no_process(tiny, tmp_path):
    done = size_until(kill_the_engine_core, "random", tiny, tmp_path)
    assert (done.code, processes_left(tmp_path)) == (1, []), done.err
    assert_one_prefix_was_filled_and_the_trial_kept(tmp_path, "synthetic")


@pytest.mark.both_engines
@pytest.mark.slow
def test_a_replica_that_does_both_is_tried_on_a_warm_cache(tiny, tmp_path):
    """Each session adds a block in each turn, and the last turns come in a crowd."""
    times = [[0, 0.1], [2, 2.1], [4, 4.1], [9, 9]]
    trace = [
        {"time_s": time, "session_id": session, "input_length": (8 + turn) * BLOCK + 1}
        | {"output_length": 3 * (1 + turn)}
        for turn, both in enumerate(times)
        for session, time in enumerate(both)
    ]
    done = kvfill(
        *("size", tiny("llama"), *FLAGS, "--strategy", REAL, "--replicas", 1, "--window", 1),
        *("--max-tpot-ms", 60, "--max-ttft-ms", 60_000, "--json", tmp_path / "r.json"),
        *("--prompts", write_trace(tmp_path / "t.jsonl", trace), "--html", tmp_path / "r.html"),
    )
    trial = load(tmp_path / "r.json").trials[0]
    assert "1 replica that does both" in done.out, done.err
    assert (trial.role, trial.start_s > 7, trial.warm_cache_tokens > 20 * BLOCK) == ("both", 1, 1)
    assert trial.prefix_hit_rate == pytest.approx(10 * BLOCK / (11 * BLOCK + 1))
    assert "time to the first token" in (tmp_path / "r.html").read_text()
