"""Steps from scripted token events."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfill.measure.backend import DeviceEvent, DraftEvent
from kvfill.measure.engines.http.answers import Arrival
from kvfill.measure.engines.http.observed import timeline_of
from kvfill.measure.results.timer import first_token_ms, time_run
from tests.support.scripted import run_of


@given(
    starts=st.lists(st.integers(0, 10), min_size=1, max_size=6),
    stages=st.integers(1, 3),
    tokens=st.integers(1, 4),
)
def test_only_steps_of_the_whole_batch_are_timed(starts, stages, tokens):
    """Steps take 5 ms with every request, 50 while some wait and 1 once some have left."""
    length = 30
    clock, events = 0, []
    for step in range(max(starts) + length):
        duration = 50 if step <= max(starts) else 5 if step < min(starts) + length else 1
        for request, start in enumerate(starts):
            if start <= step < start + length:
                # A pipeline moves its requests in turns.
                events.append((request, clock + duration * (1 + request % stages) / stages, tokens))
        clock += duration
    timing = time_run(run_of(events))
    assert timing.step_ms == pytest.approx([5] * len(timing.step_ms))
    assert len(timing.step_ms) >= length - (max(starts) - min(starts)) - 7
    assert timing.acceptance_length == tokens
    assert timing.tpot_ms_mean == timing.tpot_ms(speculative=True) == pytest.approx(5 / tokens)


@pytest.mark.parametrize("timed_by", ["the engine", "a client"])
def test_requests_at_5_and_10_ms_a_token_make_300_tokens_a_second(timed_by):
    events = [(request, step * ms, 1) for request, ms in enumerate([5, 10]) for step in range(200)]
    run = run_of(events)
    if timed_by == "a client":
        streams = [[Arrival(ms / 1000, 1, 1) for of, ms, _ in events if of == r] for r in (0, 1)]
        run.timeline = timeline_of(streams, None)
    assert 2 * 1000 / time_run(run).tpot_ms_mean == pytest.approx(300)


def test_the_warm_up_and_the_last_step_are_left_out():
    times = [100, 140, 170, 190, 200, *range(205, 276, 5), 276]
    run = run_of([(0, time, 1) for time in times])
    assert time_run(run).step_ms == pytest.approx([5] * 15)
    assert first_token_ms(run.timeline) == pytest.approx([100])


def test_timing_stops_before_a_preemption():
    events = [(0, time, 1) for time in [*range(0, 100, 5), *range(200, 1000, 100)]]
    assert time_run(run_of(events, until=0.2)).step_ms.max() == pytest.approx(5)
    assert time_run(run_of(events, until=0.005)) is None


def test_a_batch_that_never_decodes_together_has_no_timing():
    in_turn = [(request, 100 * request + step, 1) for request in (0, 1) for step in range(20)]
    assert time_run(run_of(in_turn)) is None
    assert time_run(run_of(in_turn[:20], token_ids=[[], []])) is None


def test_the_mean_and_the_median_are_both_kept():
    """Every third step takes 20 ms and yields 4 tokens, and the others take 10 and yield 1."""
    clock, events, drafts, device = 0, [], [], []
    for step in range(21):
        duration, tokens = (20, 4) if step % 3 == 0 else (10, 1)
        clock += duration
        events.append((0, clock, tokens))
        drafts.append(DraftEvent(clock / 1000, 3, tokens - 1))
        device.append(DeviceEvent(clock / 1000, 8 if 4 < step < 20 else 1000))
    timing = time_run(run_of(events, drafts=drafts, device_steps=device))
    assert timing.tpot_ms_median == timing.tpot_ms(speculative=False) == pytest.approx(10)
    assert timing.tpot_ms_mean == timing.tpot_ms(speculative=True) == pytest.approx(40 / 6)
    assert (timing.acceptance_length, timing.drafted_tokens, timing.accepted_tokens) == (2, 45, 15)
    assert set(timing.device_steps_ms) == {8}
