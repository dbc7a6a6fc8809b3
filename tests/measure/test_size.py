"""`kvfill size --url`, over HTTP, against replicas whose capacity is worked out by hand."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from kvfill import measure
from kvfill.cli.main import main
from tests.support.pools import ScriptedPool, steady, write_trace
from tests.support.virtual_clock import on_a_virtual_clock

BURSTS = Path(__file__).parents[1] / "data/prompts/burst.jsonl"


@pytest.fixture
def size(tmp_path, capfd, monkeypatch, no_child):
    """Returns the exit code, all that was shown, and the result if there is one."""
    monkeypatch.chdir(tmp_path)

    def size(pool, trace, *words):
        trace = trace if isinstance(trace, Path) else write_trace(tmp_path / "t.jsonl", trace)
        with on_a_virtual_clock(monkeypatch, pool) as pool.clock:
            words = "--url", pool.url, "--prompts", trace, "--json", "r.json", *words
            code = main(["size", *map(str, words)])
        result = measure.load("r.json") if (tmp_path / "r.json").exists() else None
        return code, " ".join("".join(capfd.readouterr()).split()), result

    return size


def outcomes(result):
    assert result.complete
    assert len(result.trials) <= 6
    return {trial.replicas: trial.failures for trial in result.plain_trials}


def test_steady_traffic(size):
    """At r requests a second, 50 r steps of 10 + n ms are in flight: a step is 10 / (1 - r / 20).

    That is 20 ms at 10 a second. Of 35, four replicas get 8.75 and 17.8 ms, and three 24 ms.
    """
    pool = ScriptedPool(step_ms=10, ms_per_request=1)
    flags = "--max-tpot-ms", 20, "--window", 4, "--devices", 4, "--price-per-gpu-hour", 2.5
    code, shown, result = size(pool, steady(35, 30, 100, 50), *flags)
    assert (code, result.replicas, result.devices, result.warnings) == (0, 4, 16, [])
    assert outcomes(result) == {4: [], 3: ["target"]}
    held = result.holding_trial
    assert held.tpot_ms_mean == pytest.approx(17.8, rel=0.03)
    assert held.request_tpot_ms.p50 == pytest.approx(17.8, rel=0.03)
    assert held.tokens_per_s == pytest.approx(8.75 * 50, rel=0.04)
    assert (6 <= held.warm_requests <= 8, held.wait_ms.max < 20) == (True, True)
    assert 8.5 <= result.requests_per_s_per_replica <= 10.1 < result.requests_per_s_that_failed
    # 16 GPUs cost 40 an hour, in which 35 * 50 * 3600 tokens are made.
    assert result.cost_per_million_tokens == pytest.approx(40 / 6.3)
    assert (result.cost_per_hour, result.cost_per_month) == (40, 40 * 730)
    measured = max(trial.tokens_per_s for trial in result.trials if trial.passed)
    assert result.cost_per_million_tokens_at_full_load == pytest.approx(10e6 / 3600 / measured)
    assert held.forecast_ms == pytest.approx(held.held_ms, rel=0.02)
    assert "4 decode replicas (16 devices) behind a least-loaded router meet a mean of 20" in shown


def test_bursty_traffic(size):
    """30 come at once, and a replica runs 12. By the mean rate, 1.2 would be in flight."""
    pool = ScriptedPool(step_ms=20, max_num_seqs=12)
    _, shown, result = size(pool, BURSTS, "--max-tpot-ms", 40, "--percentile", 90)
    assert (result.replicas, result.traffic.peak_requests) == (3, 30)
    assert outcomes(result) == {3: [], 2: ["queue"]}
    assert (result.failing_trial.queued_requests, result.holding_trial.peak_requests) == (3, 10)
    assert "the queue grows" in shown


def test_traffic_that_the_cache_limits(size):
    """25 are in flight, and 7 fit in 16,000 tokens."""
    pool = ScriptedPool(step_ms=10, cache_blocks=1000)
    _, _, result = size(pool, steady(25, 30, 2000, 100), "--max-tpot-ms", 40, "--window", 5)
    assert (result.replicas, outcomes(result)) == (4, {4: [], 3: ["queue"]})
    assert result.holding_trial.cache_usage_peak == pytest.approx(7 * 2050 / 16000, abs=0.02)
    assert result.holding_trial.cache_usage_mean == pytest.approx(6.25 * 2050 / 16000, abs=0.04)


def test_requests_that_outgrow_the_cache_are_preempted(size):
    """Eight are let in with 100 tokens each, and grow to 400. Five of those fit in 2,080."""
    pool = ScriptedPool(step_ms=10, cache_blocks=130)
    _, shown, result = size(pool, [(n / 100, 100, 300) for n in range(8)], "--max-tpot-ms", 40)
    assert (result.replicas, outcomes(result)) == (2, {2: [], 1: ["preemption"]})
    # Three wait for 1.6, 1.1 and 0.5 s, of the 27 s that all eight take.
    assert result.failing_trial.preempted_share == pytest.approx(0.11, abs=0.02)
    assert "had 3 preemptions (1" in shown


def test_requests_go_out_on_time_however_far_behind_the_server_is(size):
    pool, sent = ScriptedPool(step_ms=10, max_num_seqs=4), []
    pool.on_request = lambda body: sent.append((pool.clock.now, body["max_tokens"]))
    _, _, result = size(pool, steady(10, 1, 100, 77), "--max-tpot-ms", 40, "--window", 4)
    assert outcomes(result) == {2: [], 1: ["queue"]}
    times = [time for time, max_tokens in sent if max_tokens == 77]
    first = sum(
        trial.requests for trial in result.trials[: result.trials.index(result.failing_trial)]
    )
    assert np.diff(times[first : first + 10]) == pytest.approx([0.1] * 9, abs=1e-3)


def test_a_refusal_is_a_limit_of_the_replica(size):
    """Ten come at once, and it takes four."""
    pool = ScriptedPool(step_ms=10, max_num_queued_reqs=4)
    code, _, result = size(pool, [(0, 100, 50)] * 10, "--max-tpot-ms", 40)
    assert (code, result.replicas, outcomes(result)) == (0, 3, {3: [], 2: ["refusal"]})
    assert result.failing_trial.refused_requests == 1


def test_a_server_that_refuses_everything_is_an_error(size):
    pool = ScriptedPool(step_ms=10)

    def close(stream):
        pool.max_num_queued_reqs = 0 if Path("r.json").exists() else math.inf

    pool.on_request = close
    code, shown, result = size(pool, [(0, 9, 30), (5, 9, 30)], "--max-tpot-ms", 20)
    assert (code, result.complete, "currently busy" in shown) == (1, False, True)


def test_a_server_that_hangs_within_a_trial_is_an_error_however_short_the_trial(size):
    pool = ScriptedPool(step_ms=10)
    pool.on_token = lambda stream: stream.body["max_tokens"] == 77 and stream.tokens > 5
    flags = "--max-tpot-ms", 20, "--window", 1, "--stall-timeout", 5
    code, shown, result = size(pool, [(0, 9, 77)], *flags)
    assert (code, result, "has stalled" in shown) == (1, None, True)


def test_the_server_is_read_once_within_a_window_and_its_delay_is_not_taken_off(size):
    """Each reading holds up the tokens for 100 ms."""

    class Disturbed(ScriptedPool):
        async def _metrics(self, request):
            self.clock.now += 0.1
            self.read_at.append(self.clock.now)
            return await super()._metrics(request)

    pool, sent = Disturbed(step_ms=10), []
    pool.read_at = []
    pool.on_request = lambda body: sent.append(pool.clock.now) if body["max_tokens"] == 77 else None
    flags = "--max-tpot-ms", 20, "--percentile", 99.9, "--replicas", 1
    _, _, result = size(pool, [(0, 9, 77)], *flags)
    assert sum(sent[0] < time < sent[0] + 0.75 for time in pool.read_at) == 1
    assert (result.replicas, result.trials[-1].held_ms > 50) == (None, True)


def test_chunks_of_several_tokens_are_counted(size):
    pool = ScriptedPool(step_ms=10, tokens_per_chunk=4, max_num_seqs=6)
    _, _, result = size(pool, steady(10, 8, 100, 101), "--max-tpot-ms", 20, "--window", 4)
    held = result.holding_trial
    assert (result.replicas, held.tpot_ms_mean) == (2, pytest.approx(10, rel=0.01))
    assert held.gap_ms.p50 == pytest.approx(40, rel=0.01)


def test_a_replica_that_prefills_is_not_sized_blind_to_its_prefix_cache(size):
    flags = "--max-tpot-ms", 20, "--max-ttft-ms", 900
    code, shown, result = size(ScriptedPool(counts=False), steady(5, 10, 100, 50), *flags)
    assert (code, "without --disable-log-stats" in shown, result) == (1, True, None)


def test_a_server_with_no_metrics_is_sized_without_its_cache_or_a_cost(size):
    pool, trace = (
        partial(ScriptedPool, step_ms=10, ms_per_request=4, counts=False),
        [(0, 9, 30)] * 4,
    )
    code, shown, _ = size(pool(), trace, "--max-tpot-ms", 20, "--price-per-gpu-hour", 2)
    assert (code, "give --devices" in shown) == (1, True)
    code, shown, result = size(pool(), trace, "--max-tpot-ms", 20)
    assert (code, result.replicas, result.holding_trial.cache_usage_peak) == (0, 2, None)


def test_no_answer_is_a_failure(size):
    code, shown, result = size(ScriptedPool(step_ms=30), [(0, 9, 30)] * 4, "--max-tpot-ms", 20)
    assert (code, result.complete, result.replicas) == (1, True, None)
    assert "even the shortest context, of 9 tokens, takes 30 ms a token" in shown


def test_a_near_miss_is_not_rounded_to_the_target(size):
    _, shown, _ = size(ScriptedPool(step_ms=20.03), [(0, 9, 30)], "--max-tpot-ms", 20)
    assert "took a mean of 20.03 ms" in shown


def test_a_server_that_dies_within_a_trial_leaves_the_finished_ones(size):
    pool = ScriptedPool(step_ms=10, ms_per_request=4)
    pool.on_token = lambda it: Path("r.json").exists() and it.tokens > 5 and it.transport.abort()
    code, shown, result = size(pool, [(0, 9, 30)] * 4, "--max-tpot-ms", 20, "--html", "r.html")
    assert (code, result.complete, result.replicas, len(result.trials)) == (1, False, None, 1)
    assert "the server may have died" in shown
    assert "The search is not complete" in Path("r.html").read_text()
