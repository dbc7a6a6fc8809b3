"""Rates, intervals and answers, on a virtual clock whose true figures are known."""

import csv
import itertools
import math
import random

import numpy as np
import pytest

from tests.support.processes import ROOT
from tests.support.scripted import ScriptedBackend, StepByStep, run_of, sweep


def kinds_of(result):
    return [caveat.kind for caveat in result.caveats]


def test_a_rate_is_tokens_over_time_and_the_mean_must_meet_the_target():
    def uneven():
        return StepByStep(lambda batch, step: 300 if step % 10 == 0 else 46 + batch, fits=64)

    result = sweep(uneven(), batches=[4], output_len=36)
    (point,) = result.points
    assert (point.tokens_per_s, point.tokens_per_s_per_user) == pytest.approx((4000 / 75, 40 / 3))
    assert (point.tpot_ms, point.tpot_ms_mean) == pytest.approx((50, 75))
    assert kinds_of(result) == ["uneven_steps"]
    assert sweep(uneven(), max_tpot_ms=75.1, output_len=36).max_batch[0].batch == 4


def test_uneven_ranks_each_count_for_what_they_yield():
    backend = ScriptedBackend()
    steps_ms = [5, 5, 5, 20]
    events = [(request, step * ms, 1) for request, ms in enumerate(steps_ms) for step in range(400)]
    backend.run = lambda prompts, output_len: run_of(events)
    (point,) = sweep(backend, batches=[4], provenance={"devices": 4}).points
    assert (point.tokens_per_s, point.tokens_per_s_per_device) == pytest.approx((650, 650 / 4))


@pytest.mark.parametrize(("flush_ms", "median_ms"), [(75, 75), (60, 120)])
def test_a_proxy_that_flushes_by_a_timer_is_noticed(flush_ms, median_ms):
    backend = ScriptedBackend()
    backend.run = lambda prompts, output_len: run_of(
        [(0, math.ceil(100 * step / flush_ms) * flush_ms, 1) for step in range(output_len)]
    )
    result = sweep(backend, output_len=36)
    (point,) = result.points
    assert (point.tpot_ms, point.tokens_per_s) == pytest.approx((median_ms, 10))
    assert kinds_of(result) == ["uneven_steps"]


def test_a_mean_that_only_the_noise_sets_apart_gets_no_word():
    levels = iter([1, 40, 50, 70])
    assert kinds_of(sweep(ScriptedBackend(lambda batch: next(levels)))) == ["noisy"]


@pytest.mark.parametrize(
    ("percentile", "output_len", "between", "within"),
    [(99, 32, 0.03, 0.01), (99, 128, 0.03, 0.03), (90, 32, 0.05, 0.005), (99, 32, 0, 0.02)],
)
def test_a_percentiles_interval_covers_the_truth(percentile, output_len, between, within):
    draw = np.random.default_rng(0)
    truth = 10 * math.exp({90: 1.2816, 99: 2.3263}[percentile] * math.hypot(between, within))

    def run(prompts, output_len):
        steps = 10 * draw.lognormal(draw.normal(0, between), within, output_len)
        return run_of([(0, time, 1) for time in steps.cumsum()])

    backend = ScriptedBackend()
    backend.run = run
    results = (
        sweep(backend, percentile=percentile, output_len=output_len, repeats=None)
        for _ in range(60)
    )
    points = [result.points[0] for result in results]
    covered = [point.percentile_ms_low <= truth <= point.percentile_ms_high for point in points]
    assert np.mean(covered) >= 0.9
    assert np.median([point.percentile_ms_high for point in points]) < 1.4 * truth


def line(batch):
    return 10 + 0.1 * batch


def searched(curve, target, **settings):
    return sweep(ScriptedBackend(curve, 1024), max_tpot_ms=target, output_len=8, **settings)


@pytest.mark.parametrize("noise", [0.01, 0.03])
def test_a_noisy_search_gives_a_range_and_does_not_creep(noise):
    covered = 0
    for seed in range(20):
        draw = random.Random(seed)
        result = searched(lambda batch: line(batch) * draw.lognormvariate(0, noise), 20.65)  # noqa: B023
        near = [point.batch for point in result.points if 90 <= point.batch <= 122]
        assert not any(last - first == 2 for first, last in zip(near, near[2:], strict=False))
        (found,) = result.max_batch
        assert found.batch_low <= found.batch <= found.batch_high
        assert 0 < found.batch_high - found.batch_low < 3000 * noise
        is_wide = (
            max(found.batch_high - found.batch, found.batch - found.batch_low) > found.batch / 10
        )
        assert ("uncertain_answer" in kinds_of(result)) == is_wide
        covered += found.batch_low <= 106 <= found.batch_high
    assert covered >= 18


def test_batches_that_are_not_round_may_be_slower():
    result = searched(lambda batch: line(batch) * (1.15 if batch % 8 else 1), 30.01)
    assert result.max_batch[0].batch == 200
    grid = searched(lambda batch: line(batch) * (1.15 if batch % 8 else 1), 30.01, batches=[190])
    assert (grid.max_batch[0].batch, kinds_of(grid)) == (200, ["smaller_batch_misses"])


@pytest.mark.parametrize("quicker_from", [88, 96, 128, 150])
def test_a_quicker_kernel_is_found_past_a_miss(quicker_from):
    def curve(batch):
        return line(batch) * (18 / 28 if batch >= quicker_from else 1)

    assert searched(curve, 18.01).max_batch[0].batch == 180


with (ROOT / "tests/data/h200-llama-8b-steps.csv").open() as file:
    H200 = [tuple(map(float, row.values())) for row in csv.DictReader(file)]


@pytest.mark.parametrize("context", [256, 1024, 4096, 16384, 65536])
def test_the_staircases_of_an_h200_are_searched_exactly(context):
    """Between two measured batches, the curve is taken to be straight."""
    batches, times = zip(*(row[1:] for row in H200 if row[0] == context), strict=True)
    counts = []
    for below, above in itertools.pairwise(times[::2]):
        target = (below + above) / 2 + 1e-4
        backend = ScriptedBackend(lambda batch: np.interp(batch, batches, times), int(batches[-1]))
        result = sweep(backend, max_tpot_ms=target, output_len=4, repeats=1)
        passing = [n for n in range(1, int(batches[-1]) + 1) if backend.step_ms(n) <= target]
        assert result.max_batch[0].batch == passing[-1]
        counts.append(len(result.points))
    assert max(counts) <= 16
