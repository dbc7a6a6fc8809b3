"""Several starts of an engine as one result."""

import math
import random

import pytest

from kvfill.measure.sweep.starts import over_starts
from tests.support.noise import exit_code, failure_rate
from tests.support.scripted import ScriptedBackend, sweep


def start(level, fits=500, **settings):
    return sweep(ScriptedBackend(lambda batch: level * (5 + batch / 10), fits=fits), **settings)


def kinds(result):
    return [caveat.kind for caveat in result.caveats]


def test_the_interval_is_students_over_the_starts():
    result = over_starts([start(level, batches=[50]) for level in (1 / 1.1, 1, 1.1)])
    (point,) = result.points
    factor = 1.1 ** (4.303 / math.sqrt(3))
    assert point.repeat_tpot_ms == pytest.approx([10 / 1.1, 10, 11])
    assert (point.tpot_ms_low, point.tpot_ms, point.tpot_ms_high) == pytest.approx(
        (10 / factor, 10, 10 * factor), rel=1e-3
    )
    assert (point.tokens_per_s, point.timed_steps) == (pytest.approx(5000), 3 * 3 * 26)
    assert (result.provenance.starts, kinds(result)) == (3, ["noisy"])
    assert "more --starts" in result.warnings[0]


def test_the_answer_is_the_middle_starts_with_a_range_that_covers_them_all():
    starts = [start(level, max_tpot_ms=15.01) for level in (0.98, 1.02, 1)]
    assert [each.max_batch[0].batch for each in starts] == [103, 97, 100]
    result = over_starts(starts)
    (found,) = result.max_batch
    assert (found.batch_low, found.batch, found.batch_high) == (92, 100, 108)


def test_an_answer_that_misses_over_all_starts_is_not_given():
    starts = [start(level, max_tpot_ms=15.01, batches=[50, 100]) for level in (1, 1, 1.2)]
    result = over_starts(starts)
    (found,) = result.max_batch
    assert 50 <= found.batch < 100
    assert found.tpot_ms <= 15.01


def test_a_point_that_one_start_could_not_run_is_skipped():
    result = over_starts([start(1, fits, batches=[1, 16]) for fits in (16, 15)])
    assert ([p.batch for p in result.points], [s.batch for s in result.skipped]) == ([1], [16])


def test_what_one_start_warns_of_is_kept_once():
    backend = ScriptedBackend(drafts=2, accepts=1)
    assert (
        kinds(over_starts([start(1), sweep(backend), sweep(backend)])).count("unreal_acceptance")
        == 1
    )


def test_what_differs_between_starts_is_no_loss():
    def rate(trials, **case):
        noise = {"sigmas": (0.005, 0.005), "start_sigma": 0.02}
        return failure_rate(random.Random(0), trials, points=6, **noise, **case)

    assert rate(200) < 0.05
    assert rate(300, starts=3) < 0.05
    assert rate(30, starts=3, slowdown=1.3) > 0.9


def test_a_search_that_differs_only_between_starts_seldom_fails_the_gate():
    draw = random.Random(0)
    pool = [start(draw.lognormvariate(0, 0.02), max_tpot_ms=15, output_len=8) for _ in range(24)]

    def fails(starts):
        chosen = draw.sample(pool, 2 * starts)
        sides = [over_starts(s) if starts > 1 else s[0] for s in (chosen[:starts], chosen[starts:])]
        return exit_code(*sides, 0) == 3

    assert sum(fails(1) for _ in range(40)) / 40 < 0.05
    assert sum(fails(3) for _ in range(300)) / 300 < 0.05
