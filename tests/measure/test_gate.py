"""What `kvfill diff --fail-over` fails, and what it lets by."""

import random
import re

import pytest

from kvfill.cli.main import main
from kvfill.measure import diff
from tests.support.noise import exit_code, result_of, shares_of_exits
from tests.support.scripted import ScriptedBackend, StepByStep, sweep


@pytest.fixture
def gate(tmp_path, capsys):
    def gate(a, b, limit="10"):
        for name, result in (("a", a), ("b", b)):
            (tmp_path / name).write_text(result.model_dump_json())
        code = main(["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--fail-over", limit])
        return code, "".join(capsys.readouterr()).splitlines()[-1]

    return gate


def slow_every(period, slow_ms, **settings):
    steps = StepByStep(lambda batch, step: slow_ms if step % period == 7 else 50)
    return sweep(steps, output_len=106, **settings)


def test_a_slower_mean_fails_though_the_median_is_the_same(gate):
    assert gate(slow_every(10, 50), slow_every(10, 300))[0] == 3
    assert gate(slow_every(10, 50), slow_every(10, 65))[0] == 0


def test_a_slower_percentile_fails_where_both_were_held_to_it(gate):
    a, b = (slow_every(25, slow_ms, percentile=99) for slow_ms in (50, 100))
    assert gate(a, b)[0] == 3
    assert gate(slow_every(25, 50, percentile=90), b)[0] == 0


def test_fewer_users_fail_though_every_common_point_is_as_quick(gate):
    a, b = (sweep(ScriptedBackend(fits=fits), max_tpot_ms=9) for fits in (12, 3))
    assert gate(a, b) == (3, "Failed: B holds 3 users where A held 12.")
    assert (gate(a, b, "80")[0], gate(b, a)[0]) == (0, 0)
    stricter = sweep(ScriptedBackend(fits=3), max_tpot_ms=8)
    assert (gate(a, stricter)[0], diff(a, stricter).max_batch) == (0, [])
    assert "other_target" in [caveat.kind for caveat in diff(a, stricter).caveats]


def test_an_earlier_releases_answer_is_judged_by_its_points(gate):
    def released(slope):
        result = sweep(ScriptedBackend(lambda batch: 5 + slope * batch, 99), max_tpot_ms=15.1)
        update = dict.fromkeys(["batch_low", "batch_high"])
        return result.model_copy(
            update={"max_batch": [result.max_batch[0].model_copy(update=update)]}
        )

    (change,) = diff(released(0.2), released(0.25), 10).max_batch
    assert (change.before, change.after, change.over_limit) == (50, 40, True)


@pytest.mark.parametrize("batches", [[1, 12], [12]])
def test_a_point_that_can_no_longer_run_fails(batches, gate):
    a, b = (sweep(ScriptedBackend(fits=fits), batches=batches) for fits in (12, 3))
    assert gate(a, b, "90") == (3, "Failed: B cannot run 1 point that A ran.")
    assert not diff(a, b).failed


def test_a_context_that_was_shortened_for_a_can_be_lost_too(gate):
    a, b = (sweep(ScriptedBackend(fits=n), contexts=[4096], batches=[1, 2]) for n in (2, 1))
    assert gate(a, b)[0] == 3


def test_an_unfinished_b_is_no_pass(gate):
    a = sweep(ScriptedBackend())
    code, words = gate(a, a.model_copy(update={"complete": False}))
    assert (code, "B is not complete" in words) == (1, True)


def test_a_doubling_that_noise_hides_is_no_pass_and_the_advice_settles_it(gate):
    code, words = gate(result_of([[7, 10, 15]]), result_of([[14, 20, 30]]))
    (repeats,) = map(int, re.findall(r"--repeats (\d+)", words))
    assert (code, 3 < repeats < 9) == (1, True)
    again = -(-repeats // 3)
    assert gate(result_of([[7, 10, 15] * again]), result_of([[14, 20, 30] * again]))[0] == 3


def test_two_equal_runs_on_the_defaults_pass():
    draw = random.Random(0)

    def measured():
        backend = ScriptedBackend(lambda batch: draw.lognormvariate(2, 0.015))
        return sweep(backend, batches=[1, 2, 4, 8], repeats=None)

    assert {exit_code(measured(), measured(), 10) for _ in range(10)} == {0}


@pytest.mark.parametrize("points", [1, 6])
@pytest.mark.parametrize("starts", [1, 3])
def test_the_gate_allows_for_what_differs_between_starts(starts, points):
    noise = {"sigmas": (0.01, 0.01), "start_sigma": 0.03 / 2**0.5, "starts": starts, "limit": 10}
    equal = shares_of_exits(random.Random(0), 200, points, **noise)
    assert equal[3] < 0.05
    assert starts == 1 or equal[0] >= 0.8
    assert shares_of_exits(random.Random(0), 200, points, slowdown=1.25, **noise)[0] < 0.01


def test_false_alarms_stay_under_5_percent_over_grids_with_searches():
    draw = random.Random(0)

    def noisy():
        levels = {}

        def step_ms(batch, step):
            if not step:
                levels[batch] = draw.lognormvariate(0, 0.02)
            hiccup = 2 if draw.random() < 0.01 else 1
            return (10 + batch) * levels[batch] * draw.lognormvariate(0, 0.02) * hiccup

        grid = {"contexts": [8, 16, 32], "batches": [1, 2, 4], "percentile": 90, "max_tpot_ms": 22}
        return sweep(StepByStep(step_ms, fits=40), **grid)

    results = [noisy() for _ in range(16)]
    failures = [exit_code(a, b, 0) == 3 for a in results for b in results if a is not b]
    assert sum(failures) / len(failures) < 0.05


@pytest.mark.parametrize(
    ("a", "b", "differs"),
    [
        (None, {"temperature": 0.0, "top_p": 0.9}, False),
        (None, {"temperature": 0.6}, True),
        ({"temperature": 0.6, "top_p": 1.0}, {"temperature": 0.6, "top_p": 0.95}, True),
    ],
)
def test_it_says_when_the_sampling_differs(a, b, differs):
    from kvfill.measure.results.models import Sampling

    sides = [sweep(ScriptedBackend(), provenance={"sampling": s and Sampling(**s)}) for s in (a, b)]
    assert ("other_sampling" in [caveat.kind for caveat in diff(*sides).caveats]) == differs
