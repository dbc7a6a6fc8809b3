"""The search for the largest batch, on curves whose answer is known."""

import math
import random
import statistics
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfill.measure.backend import BatchRefused, largest_passing
from kvfill.measure.sweep.report import answers
from kvfill.measure.sweep.search import FAILED, BatchTime, bracket, next_batch
from tests.support.scripted import ScriptedBackend, run_of, sweep

CURVES = {
    "linear": lambda batch: 10 + 0.1 * batch,
    "mostly fixed": lambda batch: 10 + 0.01 * batch,
    "flat, then linear": lambda batch: max(10, 0.12 * batch) + 0.01 * batch,
    "convex": lambda batch: 5 + 0.02 * batch + 0.0004 * batch**2,
    "experts fill up": lambda batch: 25 - 20 * 0.97**batch + 0.05 * batch,
    "padded to 8": lambda batch: 10 + 0.48 * math.ceil(batch / 8) + 0.04 * batch,
}


def searched(curve, answer, noise=0.0):
    draw = random.Random(answer)
    backend = ScriptedBackend(lambda batch: curve(batch) * draw.lognormvariate(0, noise), 1024)
    target = (curve(answer) + curve(answer + 1)) / 2
    return sweep(backend, max_tpot_ms=target, output_len=8)


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("name", CURVES)
def test_an_answer_near_200_takes_fewer_points_than_doubling_and_bisecting(name, noise):
    counts = []
    for answer in range(190, 211, 5):
        tried = []
        largest_passing(lambda batch: tried.append(batch) or batch <= answer, 1024)  # noqa: B023
        result = searched(CURVES[name], answer, noise)
        counts.append(len(result.points) / len(tried))
        found = result.max_batch[0].batch
        # On a flat curve, noise hides more requests than that.
        is_hidden = abs(CURVES[name](found) / CURVES[name](answer) - 1) < 2 * noise
        assert is_hidden or found == pytest.approx(answer, rel=0.05 if noise else 0)
    assert statistics.median(counts) <= 13 / 16


@given(st.lists(st.sampled_from([0, 0, 0.1, 1, 500]), min_size=1, max_size=300), st.data())
def test_any_rising_curve_is_searched_exactly(rises, data):
    times = [1 + sum(rises[: batch + 1]) for batch in range(len(rises))]
    target = data.draw(st.sampled_from([0.5, *times]))
    runs_up_to = data.draw(st.integers(0, len(times) + 50))
    trials = {}
    while batch := next_batch(trials, target, len(times)):
        assert batch not in trials
        trials[batch] = BatchTime(*[times[batch - 1]] * 3) if batch <= runs_up_to else FAILED
    passing = sum(time <= target for time in times)
    assert bracket(trials, target, len(times))[0] == min(passing, runs_up_to)
    assert len(trials) <= 45


def test_an_answer_that_passed_by_luck_fails_its_confirmation():
    lucky = iter([4.0] * 3)
    backend = ScriptedBackend(lambda batch: next(lucky, 6.0) if batch == 5 else batch)
    result = sweep(backend, batches=[5], max_tpot_ms=4.5)
    assert result.max_batch[0].batch == 4
    repeats = {point.batch: len(point.repeat_tpot_ms) for point in result.points}
    assert (repeats[4], repeats[5]) == (6, 6)


class Hiccups(ScriptedBackend):
    """One step in 20 takes twice as long."""

    def run(self, prompts, output_len):
        clock, events, prompts = 0, [], list(prompts)
        for step in range(output_len):
            clock += len(prompts) * (2 if step % 20 == 10 else 1)
            events += [(request, clock, 1) for request in range(len(prompts))]
        return run_of(events, cache_usage=len(prompts) / 16)


def test_a_percentile_is_what_must_meet_the_target():
    assert sweep(Hiccups(), max_tpot_ms=10.9).max_batch[0].batch == 10
    assert sweep(Hiccups(), max_tpot_ms=10.9, percentile=90).max_batch[0].batch == 10
    result = sweep(Hiccups(), max_tpot_ms=10.5, percentile=99, provenance={"devices": 4})
    assert all(point.timed_steps >= 200 for point in result.points)
    assert answers(result) == [
        "With contexts of 8 tokens, this deployment holds 5 users under 10.5 ms a token at p99. "
        "Each gets a token every 5.38 ms on average (99% of them within 10.0 ms), which makes 929 "
        "tokens/s in all, or 232 for each of 4 devices. The limit is the target, and 31% of the "
        "KV cache is used."
    ]


def test_a_percentile_gets_the_steps_that_it_needs():
    result = sweep(ScriptedBackend(), percentile=99.9)
    assert (result.points[0].timed_steps >= 2000, result.caveats) == (True, [])
    (warning,) = sweep(ScriptedBackend(), percentile=99.999, output_len=2000).warnings
    assert warning.startswith("p99.999 needs 200000 timed steps")


def test_with_speculation_a_percentile_is_of_the_time_for_a_token():
    (point,) = sweep(ScriptedBackend(drafts=3, accepts=1), percentile=99).points
    assert (point.step_ms_p99, point.percentile_ms) == pytest.approx((5, 2.5))


@pytest.mark.parametrize(("target", "fits", "answer"), [(6.5, 99, 24), (99, 30, 30), (99, 3, 3)])
def test_ranks_are_searched_evenly_filled(target, fits, answer):
    backend = ScriptedBackend(lambda batch: math.ceil(batch / 4), fits)
    backend.info = replace(backend.info, num_ranks=4)
    result = sweep(backend, max_tpot_ms=target)
    assert result.max_batch[0].batch == answer
    assert all(point.batch % 4 == 0 or point.batch in (1, fits) for point in result.points)


def test_a_limit_that_only_a_trial_shows_ends_the_search():
    def step_ms(batch):
        if batch > 37:
            raise BatchRefused("the server's limit", 37)
        return 5

    result = sweep(ScriptedBackend(step_ms, fits=9999), max_tpot_ms=100)
    assert [(m.batch, m.limited_by) for m in result.max_batch] == [(37, "the server's limit")]
    assert [skipped.largest_batch for skipped in result.skipped] == [37]
