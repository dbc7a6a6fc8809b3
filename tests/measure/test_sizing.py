"""The answer, and how trials are judged, on a replica with a virtual clock."""

import itertools
import random
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from kvfill.errors import KVFillError
from kvfill.measure.sizing import trials
from tests.support.pools import VirtualPool, size, steady, write_trace

DATA = Path(__file__).parents[1] / "data/prompts"
LOGS = DATA.parent / "sizing"
__all__ = ["size"]


def test_a_second_kind_of_peak_is_not_hidden_by_the_first(size):
    """The long prompts have the most context, and the chats at the end need the replicas."""
    result = size(VirtualPool(40, 2), LOGS / "two-peaks.csv", max_tpot_ms=100, window=60)
    assert (result.replicas, result.holding_trial.start_s >= 120) == (4, True)


def test_the_default_router_spreads_one_sessions_requests(size):
    spread, hashed = (
        size(VirtualPool(40, 5), LOGS / "subagents.json", 100, 60, router=router)
        for router in ("least-loaded", "session-hash")
    )
    assert (spread.replicas, hashed.replicas, hashed.obstacle.cause) == (2, None, "session")
    assert [each.replicas for each in spread.estimates.by_router] == [2, 2, None]


def test_round_robin_sends_every_other_request_to_one_replica(size):
    """Those are the long ones, of which 15 are in flight. Ten fit under the target."""
    trace = [(n / 10, 100, 150 if n % 2 else 2) for n in range(300)]
    blind, aware = (
        size(VirtualPool(ms_per_request=1), trace, router=router, replicas=2)
        for router in ("round-robin", "least-loaded")
    )
    assert (blind.replicas, aware.replicas) == (None, 2)


def test_with_speculation_a_token_takes_what_steps_of_its_load_yield(size):
    pool = VirtualPool(90, tokens_a_step=lambda batch: 3 if batch <= 4 else 1)
    result = size(pool, LOGS / "spec-burst.jsonl", 60, 60, percentile=99)
    held = result.holding_trial.held_ms, result.failing_trial.held_ms
    assert (result.replicas, held) == (3, pytest.approx((30, 90), rel=0.03))


def test_a_cliff_between_two_measured_batches_is_found(size):
    """45 come at once, and a step of more than 22 takes three times as long."""
    pool = VirtualPool(slowdown=lambda _, batch: 3 if batch > 22 else 1)
    result = size(pool, [(0, 100, 100)] * 45)
    assert (result.replicas, all(trial.as_forecast for trial in result.trials)) == (3, True)


@pytest.mark.parametrize(("rate", "replicas"), [(15, 2), (65, 7), (125, 13), (235, 24)])
def test_many_replicas_take_no_more_trials(rate, replicas, size):
    """One holds 10 requests a second."""
    result = size(VirtualPool(ms_per_request=1), steady(rate, 12, 100, 50))
    assert result.replicas == pytest.approx(replicas, rel=0.05)
    assert len(result.trials) <= 6


def test_each_limit_that_the_pool_comes_near_has_a_trial(size):
    """Three peaks: of the time, of the cache, and of the slots."""
    pool = VirtualPool(ms_per_request=0.1, ms_per_1k_tokens=0.1, max_num_seqs=40, cache_tokens=50e3)
    trace = [(0, 1800, 200)] * 20 + [(20, 24_000, 20)] * 2 + [(40, 10, 200)] * 38
    trace += [(19.5, 10, 450)] * 9
    result = size(pool, trace)
    starts = {trial.limit: trial.start_s for trial in result.plain_trials}
    assert (result.replicas, starts["time"] < 5 < starts["cache"] < 25 < starts["slots"]) == (
        1,
        True,
    )


def test_one_replica_says_how_much_more_it_holds(size):
    result = size(VirtualPool(ms_per_request=1), steady(3, 30, 100, 50), window=10)
    assert (result.replicas, result.headroom) == (1, pytest.approx(10 / 3, rel=0.12))
    assert 9 < result.requests_per_s_per_replica <= 10.2
    assert len(result.trials) <= 6


def test_no_more_traffic_is_tried_than_the_client_can_hold(size, monkeypatch):
    monkeypatch.setattr(trials, "MAX_PROMPT_TOKENS", 2500)
    result = size(VirtualPool(ms_per_request=1), steady(3, 30, 100, 50))
    assert (result.replicas, result.headroom, len(result.trials)) == (1, 1, 1)
    with pytest.raises(KVFillError, match="holds 2,500 at once: give a shorter --window"):
        size(VirtualPool(ms_per_request=1), steady(3, 30, 100, 50), window=20)


def test_a_percentile_needs_more_replicas_for_a_short_peak_than_the_mean_does(size):
    trace = steady(2, 20, 100, 100) + [(10, 100, 10)] * 24
    mean, tail = (
        size(VirtualPool(ms_per_request=1), trace, window=20, percentile=p) for p in (None, 99)
    )
    # 24 and the 2 or 3 that were there: three replicas keep each to the 10 that 20 ms allow.
    assert (mean.replicas, tail.replicas) == (1, 3)


def test_a_percentile_of_requests_weighs_a_short_request_like_a_long_one(size):
    """The 24 short ones make 3% of the tokens, and over half of the requests."""
    trace = steady(1, 18, 100, 200) + [(10.013, 100, 5)] * 24
    tokens, requests = (
        size(VirtualPool(ms_per_request=1), trace, window=30, percentile=90, percentile_of=unit)
        for unit in ("tokens", "requests")
    )
    assert (tokens.replicas, requests.replicas) == (1, 3)
    failed = requests.failing_trial
    assert failed.held_ms == pytest.approx(failed.request_tpot_ms.p90, rel=0.01)


def test_a_request_that_is_too_slow_by_itself_counts_as_its_share_of_the_tokens(size):
    pool, trace = VirtualPool(ms_per_1k_tokens=0.4), steady(20, 30, 100, 50)
    few, many = (size(pool, [*trace, (12, 50_000, n)], percentile=99) for n in (20, 200))
    assert (few.replicas is None, many.replicas, many.obstacle.cause) == (False, None, "request")
    assert (many.obstacle.start_s, many.obstacle.ms) == (12, pytest.approx(30, rel=0.02))


def pausing_in(paused_trial):
    """For 300 steps' time, at the trial's 100th step."""
    steps = itertools.count()
    return lambda trial, _: 300 if trial == paused_trial and next(steps) == 100 else 1


@pytest.mark.parametrize("trial", [1, 2, 3])
def test_one_pause_of_the_server_changes_no_answer(trial, size):
    pool = VirtualPool(ms_per_request=1, slowdown=pausing_in(trial))
    assert size(pool, steady(115, 30, 100, 50), window=10).replicas == 12


def test_a_trial_that_decides_against_its_forecast_runs_again_on_the_same_requests(size):
    pool = VirtualPool(ms_per_request=1, slowdown=pausing_in(1))
    first, second, *_ = size(pool, steady(115, 30, 100, 50), window=10).trials
    assert (first.void, first.passed, second.void, second.passed) == (True, False, False, True)
    assert pool.schedules[0] == pool.schedules[1]


@pytest.mark.parametrize(("factor", "replicas"), [(1.4, 9), (0.6, 2)])
def test_trials_correct_what_the_steady_batches_showed(factor, replicas, size):
    """A replica then holds 4.3 or 23 requests a second, where it seemed to hold 10."""
    pool = VirtualPool(ms_per_request=1, slowdown=lambda trial, _: factor if trial else 1)
    result = size(pool, steady(35, 30, 100, 50))
    assert (result.replicas, result.holding_trial.as_forecast) == (replicas, True)
    assert len(result.trials) <= 7


def test_a_trial_in_which_the_client_was_slow_decides_nothing(size):
    def pool(slow_trials):
        return VirtualPool(
            ms_per_request=1,
            slowdown=lambda trial, _: 2 if trial in slow_trials else 1,
            client_is_slow=slow_trials.__contains__,
        )

    result = size(pool({1}), steady(35, 30, 100, 50))
    assert (result.replicas, result.trials[0].void) == (4, True)
    with pytest.raises(KVFillError, match="this client could not keep up"):
        size(pool({1, 2}), steady(35, 30, 100, 50))


def test_a_given_pool_gets_the_same_requests_from_any_server(size):
    draw = random.Random(0)
    trace = [(draw.uniform(0, 40), draw.randint(9, 900), draw.randint(9, 200)) for _ in range(400)]
    pools = VirtualPool(8, 0.2), VirtualPool(12, 0.5, 0.3)
    quick, slow = (size(pool, trace, replicas=4) for pool in pools)
    assert (quick.replicas, slow.replicas, len(quick.trials)) == (4, 4, 1)
    assert pools[0].schedules == pools[1].schedules


def test_a_given_pool_is_not_failed_for_a_start_that_it_would_never_have(size):
    """At the target's pace 40 would be in flight, and at its own 4."""
    result = size(VirtualPool(max_num_seqs=6), steady(2, 99, 100, 200), 100, replicas=1)
    assert ([trial.passed for trial in result.trials], result.replicas) == ([False, True], 1)


def test_the_next_questions_are_answered_from_the_same_run(size):
    """A replica holds 10 requests a second, and 20 under a target of 30 ms, less a little."""
    trace = steady(35, 20, 100, 50) + steady(15, 20, 100, 50, start=3 * 3600 + 100)
    estimates = size(VirtualPool(ms_per_request=1), trace).estimates
    assert [each.replicas for each in estimates.by_hour] == [4, 0, 0, 2]
    assert [each.replicas for each in estimates.by_traffic] == [6, 8]
    assert [each.replicas for each in estimates.by_target] == [None, 6, 4, 3, 3]
    down = estimates.one_replica_down
    assert (down.failures, down.held_ms) == (["target"], pytest.approx(24, rel=0.03))


FLOWS = st.lists(
    st.tuples(st.integers(1, 12), st.integers(10, 4000), st.integers(5, 60), st.integers(0, 5)),
    min_size=2,
    max_size=3,
)


@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(FLOWS, st.sampled_from([None, 99]), st.sampled_from(["least-loaded", "round-robin"]))
def test_adding_traffic_never_lowers_the_answer(tmp_path_factory, flows, percentile, router):
    """Each flow has a rate, its lengths and its start. They overlap, unless the router is blind.

    Requests in between change which ones round robin brings together, and can truly help a pool.
    """
    if router == "round-robin":
        flows = [(*flow[:3], 3 * index) for index, flow in enumerate(flows)]
    path, answers = tmp_path_factory.mktemp("added") / "t.jsonl", []
    for some in (flows[:-1], flows):
        trace = [row for rate, *lengths, at in some for row in steady(rate, 8, *lengths, 5 * at)]
        question = {"max_tpot_ms": 20, "window": 4, "percentile": percentile, "router": router}
        question["time_field"] = "time_s"
        with pytest.MonkeyPatch.context() as patch:
            pool = VirtualPool(10, 2, 1, max_num_seqs=8)
            answers.append(pool.size(patch, write_trace(path, sorted(trace)), **question).replicas)
    assert answers == sorted(answers)


def test_a_pool_that_holds_where_a_larger_one_does_not_is_said_to_be_lucky(size):
    """Every third request is long. Behind round robin, three replicas send all those to one."""
    trace = [(n / 10, 100, 2 if n % 3 else 100) for n in range(200)]
    result = size(VirtualPool(ms_per_request=2.2), trace, router="round-robin")
    assert (result.replicas, [each.kind for each in result.caveats]) == (2, ["lucky_pool"])


def test_a_small_error_does_not_fail_a_trial_whose_window_sees_few_requests_end(size):
    """Steps take 11 ms in the trials, where 10 were forecast. Three requests are cut off."""
    pool = VirtualPool(slowdown=lambda trial, batch: 1.1 if trial else 1)
    trace = [(0, 100, 2000), (0.1, 100, 50), (0.2, 100, 3000), (0.3, 100, 4000)]
    result = size(pool, trace, 12, 2, percentile_of="requests", percentile=99)
    plain = [trial for trial in result.trials if trial.traffic_multiple == 1]
    assert {(trial.replicas, trial.passed, round(trial.held_ms)) for trial in plain} == {
        (1, True, 11)
    }
