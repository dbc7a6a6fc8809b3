"""`kvfill size --url`, over HTTP, against replicas whose capacity is worked out by hand."""

from pathlib import Path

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
        with on_a_virtual_clock(monkeypatch, pool):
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
    assert 8.75 <= result.requests_per_s_per_replica <= 10 < result.requests_per_s_that_failed
    # 16 GPUs cost 40 an hour, in which 35 * 50 * 3600 tokens are made.
    assert result.cost_per_million_tokens == pytest.approx(40 / 6.3)
    assert result.cost_per_million_tokens_at_full_load == pytest.approx(40 / 6.3 / result.headroom)
    assert "4 replicas (16 devices) hold the busiest 4 s at a mean of 17." in shown
    assert "; 3 do not, as the target was missed" in shown
    assert "A million output tokens cost 6.35 at the trace's mean rate" in shown
    assert "it leaves out prefill, and the transfer of KV" in shown


def test_bursty_traffic(size):
    """30 come at once, and a replica runs 12. By the mean rate, 1.2 would be in flight."""
    pool = ScriptedPool(step_ms=20, max_num_seqs=12)
    _, shown, result = size(pool, BURSTS, "--max-tpot-ms", 40, "--percentile", 90)
    assert (result.replicas, result.traffic.peak_requests) == (3, 30)
    assert outcomes(result) == {3: [], 2: ["queue"]}
    assert (result.failing_trial.queued_requests, result.holding_trial.peak_requests) == (3, 10)
    assert "hold the busiest minute at a p90 of 20.0 ms a token; 2 do not, as the queue" in shown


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
    assert "1 does not, as a full cache caused 3 preemptions" in shown
