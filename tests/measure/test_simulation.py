"""The simulation, against a pool that is replayed step by step, and against sums by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import traffic as kinds
from benchmarks import whole_pool
from kvfill.measure.backend import PrefillRules
from kvfill.measure.inputs.arrivals import ARRIVAL, arrivals_of
from kvfill.measure.inputs.prefixes import PREFIX
from kvfill.measure.inputs.trace_table import REQUEST, Trace
from kvfill.measure.sizing import traffic
from kvfill.measure.sizing.latency import LatencyModel
from kvfill.measure.sizing.prefill import PrefillModel
from kvfill.measure.sizing.replica import Limits, ReplicaModel
from kvfill.measure.sizing.simulation import ROUTERS, Stretch, simulate
from kvfill.measure.sizing.slo import SLO
from tests.support.pools import VirtualPool, size, steady

__all__ = ["size"]


@pytest.mark.parametrize("router", ROUTERS)
def test_each_window_agrees_with_a_replay_of_the_whole_pool(router):
    requests = kinds.merged(
        0, kinds.flow(np.random.default_rng(0), 30, 0, 90, 9000, 200)
    ).requests()
    true = whole_pool.replay_pool(requests, 4, router, 200)
    arrivals = np.zeros(len(requests.time), ARRIVAL)
    arrivals["time"], arrivals["session"], arrivals["delay"] = (
        requests.time,
        requests.session,
        np.nan,
    )
    arrivals["prompt_len"], arrivals["output_len"] = requests.prompt, requests.output
    contexts, table = whole_pool.step_table()
    model = ReplicaModel(LatencyModel(contexts, table / 1000, np.array([[-2, 0.5], [2, 0.5]])))
    for percentile, tolerance in ((None, 0.02), (99, 0.08), (whole_pool.OF_REQUESTS, 0.04)):
        slo = SLO(0.02, percentile and 99, percentile == whole_pool.OF_REQUESTS, 60)
        prefixes = np.zeros(0, PREFIX)
        windows = simulate(Stretch(arrivals, 0, 200), prefixes, model, slo, 4, router).windows
        assert 1000 * slo.statistic(windows)[:6] == pytest.approx(
            true.ms[percentile][:6], tolerance
        )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=8))
def test_the_cache_holds_each_shared_block_once_and_frees_it_again(prompts):
    """They all come together, and then once more."""
    requests = np.zeros(2 * len(prompts), REQUEST)
    counts = np.array([len(ids) for ids in prompts] * 2)
    requests["num_ids"], requests["first_id"] = counts, np.cumsum(counts) - counts
    requests["prompt_len"], requests["output_len"], requests["delay"] = 100 * counts, 3, np.nan
    requests["session"], requests["time"][len(prompts) :] = np.arange(len(requests)), 1.05
    ids = np.concatenate(prompts * 2).astype(np.uint32)
    arrivals, prefixes = arrivals_of(Trace("", requests, ids, 100))
    model = ReplicaModel(
        LatencyModel.constant(0.01), Limits(cache_tokens=1e4, shares_prefixes=True)
    )
    ticks = simulate(Stretch(arrivals, 0, 2), prefixes, model, SLO(1, None, False, 12)).ticks
    blocks = {tuple(ids[:depth]) for ids in prompts for depth in range(1, len(ids) + 1)}
    assert 1e4 * ticks["peak_cache"] == pytest.approx([100 * len(blocks) + 3 * len(prompts)] * 2)


def test_a_trace_that_is_simulated_in_parts_gets_the_same_answer(size, monkeypatch):
    trace = steady(5, 300, 100, 50) + steady(30, 6, 100, 50, start=198)
    whole = size(VirtualPool(ms_per_request=1), trace)
    monkeypatch.setattr(traffic, "PART_REQUESTS", 110)
    parted = size(VirtualPool(ms_per_request=1), trace)
    assert parted.replicas == whole.replicas == 4
    assert parted.estimates.pool.held_ms == pytest.approx(whole.estimates.pool.held_ms, rel=0.01)


def prefilling(ranks=1, cache_tokens=1e6, together=True, stages=1):
    """A step takes 10 ms, and 1 ms for each token of a chunk, of which it has at most 100."""
    rules, ends = PrefillRules(100, 100, 10, True, together, stages), np.array([0.0, 100.0])
    prefill = PrefillModel(rules, ranks, ends, ends / 1000, ends, 0 * ends)
    limits = Limits(cache_tokens=cache_tokens, shares_prefixes=True)
    return ReplicaModel(LatencyModel.constant(0.01), limits, prefill=prefill)


def first_tokens_of(prompts, times, model):
    """Each prompt is a list of the IDs of blocks of 100 tokens, and has one token more."""
    requests, counts = np.zeros(len(prompts), REQUEST), np.array(list(map(len, prompts)))
    requests["num_ids"], requests["first_id"] = counts, np.cumsum(counts) - counts
    requests["prompt_len"], requests["output_len"], requests["delay"] = 100 * counts + 1, 1, np.nan
    requests["session"], requests["time"] = np.arange(len(requests)), times
    arrivals, prefixes = arrivals_of(
        Trace("", requests, np.concatenate(prompts).astype(np.uint32), 100)
    )
    return simulate(Stretch(arrivals, 0, 600), prefixes, model, SLO(1, None, False, 600, 9))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=1, max_size=12),
    st.integers(5, 9),
)
def test_hits_are_those_of_a_cache_of_blocks_that_evicts_the_least_recent(prompts, capacity):
    """One request at a time. The half block of room holds their last tokens."""
    model = prefilling(cache_tokens=100 * capacity + 50)
    cached, expected = [], []
    for ids in prompts:
        blocks = [tuple(ids[:depth]) for depth in range(1, len(ids) + 1)]
        expected.append(sum(block in cached for block in blocks))
        cached = ([block for block in cached if block not in blocks] + blocks[::-1])[-capacity:]
    simulated = first_tokens_of(prompts, np.arange(len(prompts)), model)
    assert (simulated.progress["hit"] // 100).tolist() == expected


def test_each_data_parallel_rank_has_a_budget_and_a_prefix_cache_of_its_own():
    prompts, times = [[0], [1], [2, 3], [2, 3]], [0, 0, 5, 10]
    one, two = (first_tokens_of(prompts, times, prefilling(ranks)) for ranks in (1, 2))
    # The second joins the next step, in which the first has one token left.
    assert one.first_token_s == pytest.approx([0.22, 0.232, 0.231, 0.011])
    assert two.first_token_s == pytest.approx([0.22, 0.231, 0.231, 0.231])
    assert two.progress["rank"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(("together", "seconds"), [(True, 1.51), (False, 1.01)])
def test_a_prefill_holds_up_the_other_ranks_only_if_they_step_together(together, seconds):
    """One decodes 100 tokens, and meanwhile the other rank takes 500 ms for a prompt."""
    arrivals = np.zeros(2, ARRIVAL)
    arrivals["time"], arrivals["delay"], arrivals["session"] = [0, 0.1], np.nan, [0, 1]
    arrivals["prompt_len"], arrivals["output_len"] = [2, 500], [101, 1]
    model, slo = prefilling(2, together=together), SLO(1, None, False, 600, 9)
    progress = simulate(Stretch(arrivals, 0, 600), np.zeros(0, PREFIX), model, slo).progress
    assert (progress["replica"].tolist(), progress["rank"].tolist()) == ([0, 0], [0, 1])
    assert progress["ended"][0] == pytest.approx(seconds, abs=0.003)


def test_an_independent_rank_has_its_part_of_the_cache_and_is_warmed_by_itself():
    """They take turns, and each has room for two of its three prompts."""
    prompts = [[block] for block in (0, 1, 2, 3, 4, 5, 2, 3, 0, 1)]
    simulated = first_tokens_of(prompts, np.arange(10), prefilling(2, 500, together=False))
    assert (simulated.progress["hit"] // 100).tolist() == [0] * 6 + [1, 1, 0, 0]
    assert set(simulated.cached["rank"][simulated.cached["tokens"] > 0].tolist()) == {0, 1}


@pytest.mark.parametrize(("blocks", "seconds"), [(1, 0.1), (4, 0.175), (40, 1.075)])
def test_a_prompts_chunks_follow_each_other_through_a_pipeline(blocks, seconds):
    """Each of four stages takes 25 ms for a chunk, so the last is out 75 ms after it went in."""
    model = prefilling(stages=4)._replace(latency=LatencyModel.constant(1e-5))
    simulated = first_tokens_of([list(range(blocks)), list(range(50, 50 + blocks))], [0, 9], model)
    assert simulated.first_token_s == pytest.approx([seconds] * 2, abs=0.002)
    tokens = np.array([100 * blocks])
    assert model.first_token_alone(tokens, tokens) == pytest.approx([seconds], abs=0.002)
