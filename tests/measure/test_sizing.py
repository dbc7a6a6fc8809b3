"""The window, the shares, the warm start and the search, on a replica with a virtual clock."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfill.errors import KVFillError
from kvfill.measure import SizeConfig
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.trace import read_requests_of
from kvfill.measure.sizing import search, sizer
from kvfill.measure.sizing.load import STEP_TOKENS, Load
from kvfill.measure.sizing.pace import Replica
from kvfill.measure.sizing.plan import Forecast
from kvfill.measure.sizing.report import answers
from kvfill.measure.sizing.search import Setting
from kvfill.measure.sizing.shares import route
from kvfill.measure.sizing.traffic import Traffic
from tests.support.pools import VirtualPool, steady, write_trace

DATA = Path(__file__).parents[1] / "data/prompts"


@pytest.fixture
def path_of(tmp_path):
    return lambda it: it if isinstance(it, Path) else write_trace(tmp_path / "t.jsonl", it)


@pytest.fixture
def size(monkeypatch, path_of):
    def size(pool, trace, max_tpot_ms=20, window=5, **settings):
        settings |= {"max_tpot_ms": max_tpot_ms, "window": window}
        return pool.size(monkeypatch, path_of(trace), **settings)

    return size


def traffic_in(path, max_tpot_ms=20, **settings):
    config = SizeConfig(prompts=path, max_tpot_ms=max_tpot_ms, **settings)
    file = read_prompt_file(path, config)
    return Traffic(read_requests_of(file, None, print, config.rate, config.output_len), config)


def kinds(result):
    return [caveat.kind for caveat in result.caveats]


def test_the_busiest_window_is_that_of_the_load_and_not_of_the_count(path_of):
    many_short, few_long = steady(20, 60, 50, 5), steady(1, 60, 8000, 500, start=300)
    summary = traffic_in(path_of(many_short + few_long)).summary
    assert 300 <= summary.window_start_s <= 310
    assert summary.peak_requests == 10


@settings(max_examples=30)
@given(st.lists(st.tuples(*(st.integers(2, 99),) * 3), min_size=1, max_size=12), st.integers(1, 40))
def test_no_window_has_more_load_than_the_one_that_is_found(tmp_path_factory, requests, seconds):
    path = write_trace(tmp_path_factory.mktemp("load") / "t.jsonl", requests)
    traffic = traffic_in(path, max_tpot_ms=250, window=seconds)
    start, seconds = traffic.window.start, traffic.window.seconds
    times = np.arange(0, 200, 0.25) + 0.125
    loads, first = np.zeros(len(times)), min(requests)[0]
    for arrival, prompt, output in requests:
        made = (times - (arrival - first)) / 0.25
        loads += ((made > 0) & (made < output)) * (STEP_TOKENS + prompt + made)
    means = np.convolve(loads, np.ones(round(4 * seconds)), "valid") / (4 * seconds)
    load = Load.at_pace(traffic.window.trace, 0.25)
    assert load.mean(start, seconds) == pytest.approx(means[round(4 * start)])
    assert means[round(4 * start)] >= 0.99 * means.max()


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


def test_bursts_that_could_be_rounded_times_get_a_warning(path_of):
    requests = steady(5, 60, 100, 50)
    assert traffic_in(path_of(requests)).caveats == []
    bursts = traffic_in(path_of([(time // 2 * 2, *rest) for time, *rest in requests]))
    assert kinds(bursts) == ["coarse_times"]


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


def test_a_rate_rescales_times_and_keeps_their_bursts():
    plain, quick = (traffic_in(DATA / "burst.jsonl", rate=r, window=5) for r in (None, 6.2))
    assert quick.summary.requests_per_s == pytest.approx(6.2)
    times = [each.window.trace.requests["time"][:30] for each in (plain, quick)]
    assert times[1] == pytest.approx(times[0] / 10, rel=1e-3)


def test_a_rate_gives_poisson_arrivals_to_a_file_with_no_times():
    traffic = traffic_in(DATA / "nested-usage.jsonl", rate=50)
    requests = traffic.window.trace.requests
    gaps = np.diff(requests["time"])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.06)
    assert requests["prompt_len"].mean() == pytest.approx(1000, rel=0.01)


def test_a_session_stays_on_one_replica_and_the_loads_are_even(path_of):
    turns = [
        {"session_id": n % 40, "time_s": n / 10, "input_length": 100 + n, "output_length": 50}
        for n in range(400)
    ]
    trace = traffic_in(path_of(turns)).window.trace
    dealt = route(trace, 4, 0.02)
    assert len(set(zip(trace.requests["session"], dealt, strict=True))) == 40
    assert np.bincount(dealt).tolist() == [100] * 4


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


def test_a_forecast_counts_a_prefix_once_for_those_that_are_in_flight_together(path_of):
    request = {"input_length": 2048, "output_length": 50}
    trace = [request | {"time_s": n // 4 * 9, "hash_ids": [0, 1, 2, 9 + n]} for n in range(8)]
    forecast = Forecast(traffic_in(path_of(trace)).window, Replica(costs=(0.01, 0, 0)), 0.02)
    assert forecast.distinct_share() == pytest.approx((1536 + 4 * 512) / (4 * 2048))


def test_a_trial_begins_with_the_requests_in_flight_at_the_contexts_that_they_have_reached(size):
    """Each takes 20 s at the replica's pace, and the window only 5."""
    result = size(pool := VirtualPool(max_num_seqs=25), steady(1, 100, 100, 2000))
    warm = [each for each in pool.schedules[0] if each.at == 0]
    assert len(warm) == result.trials[0].warm_requests == 20
    assert {len(each.prompt) + each.output_len for each in warm} == {2100}
    assert np.diff([len(each.prompt) for each in warm]) == pytest.approx([-100] * 19, abs=1)


@pytest.mark.parametrize("seed", range(3))
def test_a_warm_start_agrees_with_replaying_all_that_came_before(seed, monkeypatch, path_of):
    draw = random.Random(seed)
    trace = [
        (draw.uniform(0, 90), draw.randint(200, 4000), draw.randint(100, 900)) for _ in range(180)
    ]
    pool = VirtualPool(ms_per_request=0.2, ms_per_1k_tokens=0.1)
    with pool.sizer(monkeypatch, path_of(trace), max_tpot_ms=50, window=10) as its:
        warm, whole = (its.try_out(Setting(1), from_the_beginning=it) for it in (False, True))
    assert (warm.warm_requests > 10, whole.warm_requests <= 1) == (True, True)
    assert warm.tpot_ms_mean == pytest.approx(whole.tpot_ms_mean, rel=0.02)
    assert warm.cache_usage_mean == pytest.approx(whole.cache_usage_mean, rel=0.02)


@pytest.mark.parametrize(("rate", "replicas"), [(15, 2), (65, 7), (125, 13), (235, 24)])
def test_many_replicas_take_no_more_trials(rate, replicas, size):
    """One holds 10 requests a second."""
    result = size(VirtualPool(ms_per_request=1), steady(rate, 12, 100, 50))
    assert result.replicas == pytest.approx(replicas, rel=0.05)
    assert len(result.trials) <= 6


def test_the_share_that_is_replayed_is_the_hardest_and_not_the_one_with_most_tokens(size):
    """One long request outweighs 16 short ones, which a replica with 10 slots cannot hold."""
    result = size(VirtualPool(max_num_seqs=10), [(0, 40_000, 200), *[(0.01, 100, 200)] * 16])
    failed = result.failing_trial
    assert (result.replicas, failed.replicas, failed.peak_requests) == (3, 2, 10)


def test_one_replica_says_how_much_more_it_holds(size):
    result = size(VirtualPool(ms_per_request=1), steady(3, 30, 100, 50), window=10)
    assert (result.replicas, result.headroom) == (1, pytest.approx(10 / 3, rel=0.12))
    assert result.requests_per_s_per_replica <= 10.2 < result.requests_per_s_that_failed
    assert f"So it holds at least {result.headroom:.3g} times this traffic." in answers(result)[1]
    assert len(result.trials) <= 6


def test_no_more_traffic_is_tried_than_the_client_can_hold(size, monkeypatch):
    monkeypatch.setattr(sizer, "MAX_PROMPT_TOKENS", 2500)
    result = size(VirtualPool(ms_per_request=1), steady(3, 30, 100, 50))
    assert (result.replicas, result.headroom, len(result.trials)) == (1, 1, 2)
    with pytest.raises(KVFillError, match="holds 2,500 at once: give a shorter --window"):
        size(VirtualPool(ms_per_request=1), steady(3, 30, 100, 50), window=20)


def test_a_target_that_one_request_misses_has_no_answer(size):
    result = size(VirtualPool(step_ms=30), steady(10, 10, 100, 50))
    assert (result.complete, result.replicas, len(result.trials)) == (True, None, 1)
    assert answers(result)[0].startswith("No number of replicas holds this traffic")


def test_a_percentile_needs_more_replicas_for_a_short_peak_than_the_mean_does(size):
    trace = steady(2, 20, 100, 100) + [(10, 100, 10)] * 24
    mean, tail = (
        size(VirtualPool(ms_per_request=1), trace, window=20, percentile=p) for p in (None, 99)
    )
    # 24 and the 2 or 3 that were there: three replicas keep each to the 10 that 20 ms allow.
    assert (mean.replicas, tail.replicas) == (1, 3)


def test_a_pass_that_is_not_confirmed_is_not_the_answer(size):
    pool = VirtualPool(ms_per_request=1, slowdown=lambda trial, _: 1.1 if trial > 1 else 1)
    result = size(pool, steady(37, 12, 100, 50))
    assert (result.trials[0].replicas, result.trials[0].passed, result.replicas) == (4, True, 5)
    assert "trials_disagree" in kinds(result)


@pytest.mark.parametrize(("slowdown", "is_warned"), [(1.05, False), (1.4, True)])
def test_trials_of_one_share_that_differ_much_get_a_warning(slowdown, is_warned, size):
    pool = VirtualPool(max_num_seqs=5, slowdown=lambda trial, _: slowdown if trial > 2 else 1)
    result = size(pool, [(0, 100, 200)] * 10)
    assert (result.replicas, "unsteady_trials" in kinds(result)) == (2, is_warned)


def test_a_warm_start_at_the_wrong_pace_does_not_count(size):
    """Its steady batches were twice as quick, so the first trial began with half the requests."""
    pool = VirtualPool(step_ms=8, slowdown=lambda trial, _: 2 if trial else 1, max_num_seqs=50)
    result = size(pool, steady(4, 100, 100, 1000), window=2)
    assert (result.trials[0].passed, result.trials[0].void, result.replicas) == (True, True, 2)


def test_contexts_beyond_the_servers_length_are_cut_with_a_warning(size):
    pool = VirtualPool(max_model_len=1000, ms_per_request=2)
    result = size(pool, [(0, 900, 300), (1, 2000, 100), (2, 100, 100)])
    assert "leave out 60.00% of the trace's output tokens: in 2 requests" in result.warnings[0]
    assert max(len(r.prompt) + r.output_len for each in pool.schedules for r in each) == 1000


@given(st.integers(1, 300), st.integers(1, 300))
def test_the_search_ends_on_the_answer_however_wrong_its_forecast_is(needed, expected):
    def holds(replicas):
        return lambda setting: setting.replicas / setting.multiple >= replicas

    outcomes = []
    while setting := search.next_setting(outcomes, holds(expected), 1000, len(outcomes)):
        outcomes.append((setting, holds(needed)(setting)))
        assert len(outcomes) <= (6 if abs(needed - expected) < 2 else 20)
    assert needed <= search.answer(outcomes) <= math.ceil(needed * (1 + search.RESOLUTION))
