"""Replicas that prefill, on vLLM's own scheduler and prefix cache, with a virtual clock."""

import itertools
import math
import random
from dataclasses import replace

import pytest
from pydantic import ValidationError

from kvfill.core.recording.replay.texts import Texts
from kvfill.measure import KVFillError, SizeConfig
from kvfill.measure.fills.fill import Fill
from kvfill.measure.progress import ignore
from kvfill.measure.sizing import job, traffic
from kvfill.measure.sizing.headlines import headlines
from kvfill.measure.sizing.plan import plan_of
from kvfill.measure.sizing.trials import Attempt, Setting
from tests.support import groups as kv
from tests.support.pools import VirtualPool, size, steady, write_trace
from tests.support.scheduled_pool import ScheduledPool

__all__ = ["size"]


def agents(sessions=14, seconds=30, seed=0):
    """Each begins with one system prompt, and grows by a few blocks in each turn."""
    draw, requests = random.Random(seed), []
    for session in range(sessions):
        time, blocks = draw.uniform(0, seconds * 0.7), 10
        while time < seconds and blocks < 40:
            ids = [*range(4), *(1000 * (1 + session) + block for block in range(4, blocks))]
            record = {"time_s": time, "input_length": 64 * blocks, "hash_ids": ids}
            requests.append(record | {"output_length": draw.randint(4, 12), "session_id": session})
            time, blocks = time + draw.uniform(1, 3), blocks + draw.randint(1, 3)
    return sorted(requests, key=lambda each: each["time_s"])


def kinds(result):
    return {caveat.kind for caveat in result.caveats}


def test_a_prefill_pool_is_sized_by_its_prompt_tokens(size):
    """A prompt takes two steps and 120 ms, so one replica takes 8.3 a second."""
    result = size(ScheduledPool(), steady(20, 12, 1002, 50), None, max_ttft_ms=300, role="prefill")
    assert (result.replicas, result.decided_by) == (3, "first_token")
    assert result.ttft_ms.p50 == pytest.approx(120, rel=0.01)
    assert (result.failing_trial.failures, kinds(result)) == (["first_token"], {"no_prefixes"})
    assert result.holding_trial.forecast_ttft_ms == pytest.approx(120, rel=0.02)
    assert headlines(result)[0].startswith("3 prefill replicas (6 devices)")


@pytest.mark.parametrize(
    ("tpot", "ttft", "replicas", "decided_by"), [(15, 900, 3, "time"), (900, 150, 2, "first_token")]
)
def test_either_target_can_decide_for_replicas_that_do_both(tpot, ttft, replicas, decided_by, size):
    """With N replicas, chunks take 1 / N of the time, so a token takes 10 / (1 - 1 / N) ms."""
    trace = steady(9.5, 12, 1002, 100)
    result = size(ScheduledPool(), trace, tpot, max_ttft_ms=ttft, window=3)
    assert (result.provenance.role, result.replicas) == ("both", replicas)
    assert result.decided_by == decided_by
    assert result.holding_trial.tpot_ms_mean == pytest.approx(10 / (1 - 0.95 / replicas), rel=0.06)
    assert all(trial.as_forecast for trial in result.trials)


def test_the_replica_with_the_slowest_request_is_the_hardest_for_a_target_of_requests(size):
    """A prefill holds up two long requests on one replica, and a short one on the other."""
    each = [(0, 100, 300), (0.1, 100, 2), (0.2, 100, 300), (0.9, 100, 6)]
    each += [(0.91, 3000, 1), (0.92, 3000, 1)]
    settings = {"router": "round-robin", "percentile_of": "requests", "percentile": 99}
    result = size(ScheduledPool(ms_per_request=2), each, 30, 8, max_ttft_ms=900, **settings)
    failed = [trial for trial in result.plain_trials if trial.replicas == 2]
    assert [(trial.passed, trial.held_ms > 30) for trial in failed] == [(False, True)]


def test_a_split_deployment_has_both_pools_and_their_ratio(size):
    settings = {"max_ttft_ms": 300, "role": "split", "price_per_gpu_hour": 1.5}
    result = size(ScheduledPool(ms_per_request=1), steady(20, 12, 1002, 40), 20, **settings)
    assert [pool.replicas for pool in result.pools.values()] == [3, 2]
    assert (result.devices, result.prefill_per_decode, result.cost_per_hour) == (10, 1.5, 15)
    assert {trial.role for trial in result.trials} == {"prefill", "decode"}
    answer, scope, _ = headlines(result)
    assert answer.startswith("3 replicas for prefill and 2 for decode (10 devices)")
    assert "transfer of KV" in scope
    assert "20,040 prompt tokens a second" in headlines(result.pools["decode"])[1]


def trials_of(pool, requests, monkeypatch, tmp_path):
    """Of one late window: with a warm start, with a cold one, and from the trace's beginning."""
    monkeypatch.setattr(job, "deployment_of", lambda *_, **__: pool)
    trace = write_trace(tmp_path / "t.jsonl", requests)
    config = SizeConfig(prompts=trace, max_tpot_ms=99, max_ttft_ms=999, window=6)
    with job.sizer_of(config, ignore) as sizer:
        simulator = sizer.simulator
        late = [simulator.parts[0]._replace(start=22, stop=28)]
        share = replace(simulator, parts=late).hardest(1, "time")
        for lead, pool.is_warmed in ((None, True), (None, False), (math.inf, True)):
            plan = plan_of(share, simulator.prefixes, simulator.model, simulator.slo, lead)
            yield sizer.run_once(Attempt(Setting(1, "time"), plan, None)).trial


GROUPS = {
    "full attention": [kv.attention(layers=1)],
    "windowed": [kv.attention(layers=1), kv.window(layers=1)],
    "recurrent": [kv.attention(layers=1), kv.mamba(layers=1, aligned=True)],
}


@pytest.mark.parametrize(
    ("groups", "num_blocks"), [*((name, 4000) for name in GROUPS), ("full attention", 1100)]
)
def test_a_warm_trial_is_as_one_from_the_beginning(groups, num_blocks, monkeypatch, tmp_path):
    pool = ScheduledPool(groups=GROUPS[groups], num_blocks=num_blocks, ms_per_pair=2e-5)
    warm, cold, whole = trials_of(pool, agents(), monkeypatch, tmp_path)
    assert warm.prefix_hit_rate == pytest.approx(whole.prefix_hit_rate, abs=0.02)
    assert warm.prefix_hit_rate == pytest.approx(warm.forecast_hit_rate, abs=0.03)
    # vLLM 0.32 leaves a recurrent state in fewer places than the warm cache does.
    tolerance = 0.1 if groups == "recurrent" else 0.05
    assert warm.ttft_ms.mean == pytest.approx(whole.ttft_ms.mean, rel=tolerance)
    assert cold.prefix_hit_rate < warm.prefix_hit_rate - 0.1
    assert (warm.prefix_hit_rate > 0.8) == (num_blocks == 4000), "the small cache evicts"


def test_a_window_that_opens_on_a_backlog_of_prefill_has_its_slow_tokens(monkeypatch, tmp_path):
    decoding = [(20, 100, 180)] * 12
    trace = [(0, 100, 2), *decoding, *steady(20, 0.3, 2000, 2, start=21.2), (27, 100, 2)]
    pool = ScheduledPool(token_budget=2048, ms_per_request=0.1)
    warm, _, whole = trials_of(pool, trace, monkeypatch, tmp_path)
    assert whole.tpot_ms_mean > 15
    assert warm.tpot_ms_mean == pytest.approx(whole.tpot_ms_mean, rel=0.02)


def test_turns_that_a_log_gives_only_as_lengths_hit_the_cache(size):
    turns = [
        {"time_s": 2 * turn + session / 4, "session_id": session, "output_length": 4}
        | {"input_length": 1600 + 160 * turn}
        for turn in range(8)
        for session in range(6)
    ]
    result = size(ScheduledPool(), turns, 99, max_ttft_ms=900, window=3)
    shared = sum(1600 + 160 * turn for turn in range(7))
    assert result.estimates.pool.prefix_hit_rate == pytest.approx(shared / (shared + 2720))
    assert all(t.prefix_hit_rate == pytest.approx(t.forecast_hit_rate) for t in result.trials)


def test_new_tokens_go_on_from_the_text_that_was_filled(size):
    """Each passage counts up from a thousand of its own."""
    passages = [list(range(1000 * n, 1000 * n + 257)) for n in range(1, 9)]
    texts = {"tokens": passages, "can_cut": [True] * 8, "unit": 16, "most_units": 999}
    fill = Fill("real", "real", {"name": "real"}, texts=Texts.from_json(texts))
    turns = [
        {"time_s": turn, "session_id": 0, "input_length": 800 + 300 * turn, "output_length": 2}
        for turn in range(4)
    ]
    pool = ScheduledPool(fill=fill)
    size(pool, turns, None, max_ttft_ms=900, role="prefill", replicas=1)
    prompts = [request.prompt for request in pool.schedules[0]]
    assert len(prompts) == 4
    for before, after in itertools.pairwise(prompts):
        assert after[: len(before)] == before
        # The first four are random, so that no other request begins alike.
        rest = range(before[-1] + 5, before[-1] // 1000 * 1000 + 257)
        assert after[len(before) + 4 :][: len(rest)] == list(rest)


def test_a_hybrid_model_is_said_to_keep_fewer_prefixes(size):
    settings = {"max_ttft_ms": 900, "role": "prefill", "replicas": 1}
    for name in ("full attention", "windowed"):
        result = size(ScheduledPool(groups=GROUPS[name]), agents(4, 10), None, **settings)
        assert ("hybrid_cache" in kinds(result)) == (name == "windowed")


def test_an_answer_that_the_empty_caches_at_the_start_decide_is_said_to_be(size):
    turns = [
        {"time_s": turn + session / 8, "session_id": session, "output_length": 1}
        | {"input_length": 4000 + 100 * turn}
        for turn in range(12)
        for session in range(8)
    ]
    settings = {"max_ttft_ms": 700, "role": "prefill", "router": "session-hash", "window": 2}
    result = size(ScheduledPool(), turns, None, **settings)
    assert (result.replicas > 1, "cold_start" in kinds(result)) == (True, True)


def test_a_prompt_that_is_too_slow_on_an_idle_replica_is_named(size):
    """It takes 16 steps and 960 ms."""
    trace = [*steady(2, 30, 100, 2), (7.25, 8016, 2)]
    settings = {"max_ttft_ms": 500, "role": "prefill"}
    result = size(ScheduledPool(), trace, None, percentile=99, **settings)
    assert (result.replicas, result.obstacle.cause) == (None, "prompts")
    slow = result.slow_prompts
    assert (slow.count, slow.start_s, slow.tokens) == (1, 7.25, 8016)
    assert slow.ms == pytest.approx(960, rel=0.02)
    assert "8,016 tokens" in headlines(result)[0]
    # It is one in 61, and no window is judged by fewer than 40 requests.
    result = size(ScheduledPool(), trace, None, percentile=95, **settings)
    assert (result.replicas, "slow_prompts" in kinds(result)) == (1, True)


def test_a_prefill_pool_says_what_share_of_the_prompt_tokens_is_too_long(size):
    trace = [(0, 500, 9), (1, 3000, 9), (2, 500, 9)]
    result = size(ScheduledPool(max_model_len=1000), trace, None, max_ttft_ms=200, role="prefill")
    assert "leaves out 75.00% of the trace's prompt tokens" in result.warnings[0]


def test_a_pool_that_holds_with_no_first_token_timed_says_so(size):
    """The one request is in flight in every window but its first."""
    result = size(ScheduledPool(), [(0, 20, 400)], 100, 1, max_ttft_ms=200, replicas=1)
    assert (result.replicas, result.timed_first_tokens) == (1, None)
    assert "few_first_tokens" in kinds(result)


def test_a_trial_goes_to_a_replica_that_has_requests(size):
    """No token is decoded, so none is harder than another."""
    settings = {"max_ttft_ms": 200, "replicas": 5, "router": "round-robin"}
    result = size(ScheduledPool(), [(0, 100, 1)], **settings)
    assert [trial.requests for trial in result.trials] == [1]


def sessions_under_way(as_text=False):
    """Ten long sessions, each with a turn every 2 s. Cold, a turn takes 420 ms, and warm 15."""
    for turn, session in itertools.product(range(20), range(10)):
        length = 4000 + 16 * turn
        prompt = chr(ord("a") + session) * length
        yield {"time_s": 2 * turn + session / 5, "output_length": 4, "session_id": session} | (
            {"prompt": prompt} if as_text else {"input_length": length}
        )


@pytest.mark.parametrize(("as_text", "rate"), [(False, None), (True, None), (False, 6)])
def test_the_requests_before_a_period_warm_its_caches(as_text, rate, size):
    settings = {"max_ttft_ms": 100, "role": "prefill", "rate": rate}
    result = size(ScheduledPool(), sessions_under_way(as_text), None, since=20, **settings)
    assert (result.replicas, result.traffic.requests) == (1, 100)
    assert result.traffic.requests_per_s == pytest.approx(rate or 5)
    assert result.prefix_hit_rate > 0.99


def test_a_cold_beginning_that_decides_says_how_to_leave_it_out(size):
    settings = {"max_ttft_ms": 500, "role": "prefill", "router": "session-hash"}
    result = size(ScheduledPool(), sessions_under_way(), None, **settings)
    (caveat,) = (each for each in result.caveats if each.kind == "cold_start")
    assert (result.replicas > 1, "--since" in caveat.message) == (True, True)
    with pytest.raises(KVFillError, match="is between --since and --until"):
        size(ScheduledPool(), sessions_under_way(), None, since=100, **settings)


def test_more_stretches_are_tried_until_the_tail_has_enough_requests(size):
    trace = steady(10, 60, 200, 2)
    result = size(ScheduledPool(), trace, None, max_ttft_ms=200, role="prefill", percentile=99)
    assert len(result.first_token_trials) == 4
    assert result.timed_first_tokens >= 200
    assert "few_first_tokens" not in kinds(result)
    result = size(ScheduledPool(), trace[:90], None, max_ttft_ms=200, role="prefill", percentile=99)
    assert "few_first_tokens" in kinds(result)


def test_trials_correct_a_calibration_of_prefill_that_was_too_quick(size):
    """By the calibration two replicas would do, but under traffic a prompt takes 120 ms."""
    pool = ScheduledPool(slowdown=lambda trial, batch: 1 if trial else 0.7)
    result = size(pool, steady(20, 12, 1002, 1), None, max_ttft_ms=300, role="prefill")
    assert (result.trials[0].replicas, result.replicas) == (2, 3)
    assert result.estimates.pool.held_ttft_ms == pytest.approx(120, rel=0.05)


def test_a_small_pool_is_found_where_larger_ones_lose_their_hits(size):
    """A whole context takes 0.9 s, and each replica has to compute it once."""
    turns = [
        {"time_s": turn / 10, "session_id": 0, "input_length": 8000 + turn, "output_length": 1}
        for turn in range(10, 200)
    ]
    turns[0]["time_s"] = 0
    settings = {"max_ttft_ms": 100, "role": "prefill", "router": "round-robin", "percentile": 90}
    assert size(ScheduledPool(), turns, None, **settings).replicas == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_tpot_ms": 9, "role": "both"}, "needs --max-ttft-ms"),
        ({"max_ttft_ms": 9}, "--max-tpot-ms is required"),
        ({"max_tpot_ms": 9, "max_ttft_ms": 9, "role": "split", "replicas": 2}, "one pool's"),
    ],
)
def test_a_role_needs_its_targets(settings, words):
    with pytest.raises(ValidationError, match=words):
        SizeConfig(model="m", prompts="t.jsonl", **settings)


def test_a_server_that_cannot_be_warmed_is_refused(size):
    with pytest.raises(KVFillError, match="this release's connector"):
        size(VirtualPool(), steady(1, 5, 100, 5), max_ttft_ms=100)


def test_the_hit_rate_counts_each_prompt_once_where_the_parts_of_a_long_trace_overlap(
    size, monkeypatch
):
    """Only the prompts in the first window of the second part are new."""
    monkeypatch.setattr(traffic, "CACHE_WARM_UP", 1)
    monkeypatch.setattr(traffic, "PART_REQUESTS", 40)
    trace = [
        {"time_s": at, "input_length": 513, "output_length": 1, "block_size": 512}
        | {"hash_ids": [at if 40 <= at < 50 else 0, 1000 + at]}
        for at in range(100)
    ]
    result = size(ScheduledPool(), trace, None, 10, max_ttft_ms=500, role="prefill")
    assert result.estimates.pool.prefix_hit_rate == pytest.approx(0.89 * 512 / 513)


def test_a_replica_that_misses_the_turn_with_a_cut_history_has_no_hit_across_it(size):
    """Of three turns that take turns on two replicas, the second begins anew."""
    lengths = [1024, 128, 2048]
    trace = [
        {"time_s": at, "input_length": length, "output_length": 2, "session_id": 1}
        for at, length in enumerate(lengths)
    ]
    settings = {"max_ttft_ms": 900, "replicas": 2, "router": "round-robin"}
    result = size(ScheduledPool(), trace, 100, 8, **settings)
    assert [(trial.requests, trial.prefix_hit_rate) for trial in result.trials] == [(2, 0)]
