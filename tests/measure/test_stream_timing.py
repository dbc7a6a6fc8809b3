"""Steps from scripted arrivals at a client."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfill.measure.backend import Run
from kvfill.measure.engines.http.answers import Arrival
from kvfill.measure.engines.http.observed import timeline_of, without_bursts
from kvfill.measure.engines.http.ranks import lengths_by_rank
from kvfill.measure.results.timer import time_run


def timing_of(streams, steps_per_chunk=None, not_before=0.0, preempted=False):
    timeline = timeline_of(list(map(without_bursts, streams)), steps_per_chunk, preempted)
    return time_run(Run([[] for _ in streams], timeline._replace(not_before=not_before)))


def streams_of(starts, length, tokens_per_chunk=1):
    """Steps take 5 ms with every request, 50 while some wait and 1 once some have left."""
    last, first = max(starts), min(starts)
    steps = [50 if n <= last else 5 if n < first + length else 1 for n in range(last + length)]
    clock = [ms / 1000 for ms in itertools.accumulate(steps)]
    sent = sorted({*range(1, length, tokens_per_chunk), length})
    return [
        [Arrival(clock[start + n - 1], n - was, 1) for was, n in itertools.pairwise([0, *sent])]
        for start in starts
    ]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(1, 8))
def test_only_steps_of_the_whole_batch_are_timed(starts, tokens_per_chunk):
    timing = timing_of(streams_of(starts, 100, tokens_per_chunk))
    assert timing.step_ms == pytest.approx([5] * len(timing.step_ms))
    assert timing.tpot_ms(speculative=False) == pytest.approx(5)
    assert timing.is_bunched == (tokens_per_chunk > 1)
    left = 100 - (max(starts) - min(starts))
    assert left - 6 * tokens_per_chunk <= timing.num_steps <= left - 6


def test_requests_that_never_overlap_have_no_window():
    assert timing_of(streams_of([0, 20], 20)) is None


def test_nothing_is_timed_while_the_metrics_are_read():
    assert timing_of(streams_of([0], 32), not_before=0.149).num_steps == 10


def test_chunks_that_a_proxy_lets_go_in_a_burst_count_as_one():
    stream = [Arrival(n // 4 * 0.02 + n % 4 * 1e-5, 1, 1) for n in range(80)]
    assert timing_of([stream]).tpot_ms_median == pytest.approx(5)
    assert {each.num_chunks for each in without_bursts(stream)} == {4}


def test_timing_stops_where_a_preempted_stream_falls_silent():
    stays = [Arrival(n * 0.005 if n <= 20 else 0.1 + (n - 20) * 0.001, 1, 1) for n in range(60)]
    leaves = stays[:21] + [Arrival(1 + n * 0.001, 1, 1) for n in range(39)]
    timing = timing_of([stays, leaves], preempted=True)
    assert timing.step_ms == pytest.approx([5] * 15)


@pytest.mark.parametrize("steps_per_chunk", [1, 2])
def test_with_speculation_a_chunk_is_a_step_unless_the_server_counts_more(steps_per_chunk):
    tokens = [steps_per_chunk * (1 + 2 * (n % 2)) for n in range(26)]
    stream = [Arrival(n * 0.01 * steps_per_chunk, count, 1) for n, count in enumerate(tokens)]
    timing = timing_of([stream], steps_per_chunk)
    assert (timing.step_ms_median, timing.acceptance_length) == pytest.approx((10, 2))
    assert timing.tpot_ms(speculative=True) == pytest.approx(5)


def test_speculation_that_no_metric_shows_still_gives_the_true_tpot():
    draw = random.Random(0)
    stream = [Arrival(n * 0.01, draw.choice([1, 1, 1, 1, 2]), 1) for n in range(5000)]
    timing = timing_of([stream])
    assert timing.tpot_ms(speculative=False) == pytest.approx(10 / 1.2, rel=0.01)


@given(st.lists(st.integers(2, 5000), min_size=1, max_size=60), st.integers(1, 8))
def test_ranks_get_even_requests_and_nearly_even_tokens(lengths, num_ranks):
    by_rank = lengths_by_rank(lengths, num_ranks)
    assert sorted(itertools.chain(*by_rank)) == sorted(lengths)
    assert max(map(len, by_rank)) - min(map(len, by_rank)) <= 1
    assert max(map(sum, by_rank)) - min(map(sum, by_rank)) <= max(lengths)
