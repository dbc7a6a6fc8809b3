"""From a log to the requests that trials send, on a replica with a virtual clock."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from kvfill.errors import KVFillError
from kvfill.measure.sizing.report import size_report
from tests.support.pools import VirtualPool, size, steady

DATA = Path(__file__).parents[1] / "data/prompts"
LOGS = DATA.parent / "sizing"
__all__ = ["size"]


def kinds(result):
    return [caveat.kind for caveat in result.caveats]


def test_the_order_of_rows_and_a_gap_of_days_change_no_answer(size):
    requests = steady(35, 10, 100, 50)
    plain = size(VirtualPool(ms_per_request=1), requests)
    requests = [*steady(1, 20, 100, 50), *((time + 3 * 86400, *rest) for time, *rest in requests)]
    random.Random(0).shuffle(requests)
    late = size(VirtualPool(ms_per_request=1), requests)
    assert late.traffic.window_start_s - 3 * 86400 == pytest.approx(plain.traffic.window_start_s)
    assert (plain.replicas, late.replicas) == (4, 4)


def test_requests_with_equal_times_come_together(size):
    result = size(VirtualPool(max_num_seqs=8), [(7, 100, 200)] * 20)
    assert (result.replicas, result.traffic.peak_requests) == (3, 20)
    assert kinds(result) == ["short_trace"]


@pytest.mark.parametrize(
    ("trace", "settings", "message"),
    [
        ([(0, 100, 0), (1, 100, 0)], {}, "no request with a prompt of 2 tokens and an output"),
        ([(0, 100, 1), (1, 100, 1)], {}, "has a second output token"),
        ([(0, 70_000, 9), (1, 70_000, 9)], {}, "--max-model-len, 65536"),
        ([{"time_s": 0, "input_length": 9}], {}, "--output-field, or .* --output-len"),
        (DATA / "nested-usage.jsonl", {}, "--time-field, or .* --rate"),
        ([{"time": n, "isl": 9, "osl": 9} for n in (0, 1)], {}, "give --time-unit"),
        (DATA / "nested-usage.jsonl", {"rate": 1e9}, "size a part of that --rate"),
    ],
)
def test_what_cannot_be_sized_is_named_before_any_trial(trace, settings, message, size):
    with pytest.raises(KVFillError, match=message):
        size(pool := VirtualPool(), trace, **settings)
    assert pool.schedules == []


@pytest.mark.parametrize(
    ("name", "rate", "mean_output"),
    [
        ("simulator.csv", None, 370 / 3),
        ("bench-serve-result.json", 2, 80),
        ("cached-input.jsonl", 2, 120),
        ("session-increments.jsonl", None, 150),
        ("agent-sessions.jsonl", None, 140),
        ("agent-sessions.jsonl", 2, 140),
        ("text-input.jsonl", None, 30),
    ],
)
def test_each_tools_trace_is_sized(name, rate, mean_output, size):
    result = size(VirtualPool(ms_per_request=1), DATA / name, rate=rate)
    traffic = result.traffic
    assert traffic.tokens_per_s / traffic.requests_per_s == pytest.approx(mean_output, rel=0.02)
    assert (result.replicas, result.holding_trial.tpot_ms_mean > 10) == (1, True)


def test_a_turn_follows_the_end_of_the_one_before_and_begins_with_its_prompt(size):
    turns = [{"session_id": "a", "time_s": 0, "input_length": 600, "output_length": 150}]
    turns += [{"session_id": "a", "delay": 900, "input_length": 90, "output_length": 150}]
    size(pool := VirtualPool(ms_per_request=4), turns, window=60)
    first, second = pool.schedules[0]
    assert (second.after, second.at, len(second.prompt)) == (0, 0.9, 840)
    assert second.prompt[:600] == first.prompt


def test_prompts_share_the_blocks_that_their_ids_name_and_no_more(size):
    ids = [1, 2, 3], [1, 2, 4], [5, 2, 3]
    request = {"time_s": 0, "input_length": 1536, "output_length": 9}
    size(pool := VirtualPool(ms_per_request=2), [request | {"hash_ids": each} for each in ids])
    a, b, c = (np.array(each.prompt) for each in pool.schedules[0])
    assert ((a != b).argmax(), (a != c).argmax()) == (1024, 0)


def test_a_trial_begins_with_the_requests_in_flight_at_the_contexts_that_they_have_reached(size):
    """Each takes 20 s at the replica's pace, and the window only 5."""
    result = size(pool := VirtualPool(max_num_seqs=25), steady(1, 100, 100, 2000))
    warm = pool.schedules[0][: result.trials[0].warm_requests]
    assert [each.at for each in warm] == [0] * 20
    assert {len(each.prompt) + each.output_len for each in warm} == {2100}
    assert np.diff([len(each.prompt) for each in warm]) == pytest.approx([-100] * 19, abs=1)


def test_contexts_beyond_the_servers_length_are_cut_with_a_warning(size):
    pool = VirtualPool(max_model_len=1000, ms_per_request=2)
    result = size(pool, [(0, 900, 300), (1, 2000, 100), (2, 100, 100)])
    assert "leaves out 60.00% of the trace's output tokens: in 2 requests" in result.warnings[0]
    assert max(len(r.prompt) + r.output_len for each in pool.schedules for r in each) == 1000


def test_a_log_that_ends_before_the_pool_is_full_is_sized_as_full(size):
    """Its 2,500 tokens a second need 8.3 replicas, each of which makes 300 at the target."""
    settings = {"max_tpot_ms": 100, "window": 60, "price_per_gpu_hour": 3.6}
    result = size(VirtualPool(40, 2), LOGS / "long-outputs.csv", **settings)
    assert (result.replicas, result.traffic.repeats, result.caveats) == (9, True, [])
    assert result.tokens_per_s_per_replica == pytest.approx(290, rel=0.05)
    full_load = 2000 / result.tokens_per_s_per_replica
    assert result.cost_per_million_tokens_at_full_load == pytest.approx(full_load)


@pytest.mark.parametrize("rate", [10, 60])
def test_a_rate_is_the_one_asked_for_where_sessions_idle(rate, size):
    """A replica holds 3 requests a second."""
    trace = LOGS / "overnight-session.jsonl"
    result = size(VirtualPool(40, 5), trace, max_tpot_ms=100, window=60, rate=rate)
    assert result.traffic.requests_per_s == pytest.approx(rate)
    assert rate / 3 < result.replicas <= rate / 3 * 1.25 + 1


def test_a_rate_rescales_times_and_keeps_their_bursts(size):
    trace = [*steady(1, 99, 100, 10), *((50 + n / 10, 100, 10) for n in range(1, 9)), (99, 100, 10)]
    result = size(pool := VirtualPool(), trace, rate=10.8, replicas=1)
    gaps = np.diff([each.at for each in pool.schedules[0]])
    assert result.traffic.requests_per_s == pytest.approx(10.8)
    assert np.count_nonzero(np.abs(gaps - 0.01) < 1e-3) == 8


def test_a_rate_gives_poisson_arrivals_to_a_file_with_no_times(size):
    size(pool := VirtualPool(), DATA / "nested-usage.jsonl", rate=50, window=20, replicas=1)
    gaps = np.diff([each.at for each in pool.schedules[0] if each.at])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.1)


def test_new_sessions_share_what_the_traces_sessions_share_and_no_more(size):
    turn = {"input_length": 1536, "output_length": 50}
    trace = [
        turn | {"time_s": n, "session_id": n // 2, "hash_ids": [1, 100 + n // 2, 200 + n]}
        for n in range(20)
    ]
    result = size(pool := VirtualPool(ms_per_request=1), trace)
    prompts = [each.prompt for each in pool.schedules[-1]]
    assert result.trials[-1].traffic_multiple > 5
    assert len({tuple(prompt[:512]) for prompt in prompts}) == 1
    assert max(Counter(tuple(prompt[:1024]) for prompt in prompts).values()) == 2


def test_bursts_that_could_be_rounded_times_get_a_warning(size):
    bursts = [(time // 2 * 2, *rest) for time, *rest in steady(5, 60, 100, 50)]
    assert kinds(size(VirtualPool(), bursts, replicas=1)) == ["coarse_times"]


def test_times_are_the_logs_own_dates(size):
    result = size(VirtualPool(40, 2), LOGS / "two-peaks.csv", max_tpot_ms=100, window=60)
    assert "in the minute from 2026-12-14 07:0" in " ".join(size_report(result).notes)
