"""The simulation, against a pool that is replayed step by step, and against sums by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import traffic as kinds
from benchmarks import whole_pool
from kvfill.measure.inputs.arrivals import ARRIVAL, arrivals_of
from kvfill.measure.inputs.prefixes import PREFIX
from kvfill.measure.inputs.trace_table import REQUEST, Trace
from kvfill.measure.sizing import traffic
from kvfill.measure.sizing.latency import LatencyModel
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
    for percentile, tolerance in ((None, 0.02), (99, 0.08)):
        slo, prefixes = SLO(0.02, percentile, False, 60), np.zeros(0, PREFIX)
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
