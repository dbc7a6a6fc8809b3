import random

import pytest

from kvfill.measure import load
from kvfill.measure.intervals import paired_change
from kvfill.measure.reports import report_of
from kvfill.measure.results import Change
from kvfill.measure.verdict import cheapest_within
from tests.support.scripted import RELEASED

RESULT = load(RELEASED / "compare.json")


def changed(model, **fields):
    return model.model_copy(update=fields)


def change(low, high):
    return Change(estimate=(low + high) / 2, low=low, high=high, measurable=low * high > 0)


@pytest.mark.parametrize("repeats", [2, 5, 10])
def test_the_interval_covers_the_truth_95_times_in_100(repeats):
    draw, covered = random.Random(0), 0
    for _ in range(2000):
        drift = [draw.uniform(1, 3) for _ in range(repeats)]
        real, filled = ([d * s * draw.lognormvariate(0, 0.05) for d in drift] for s in (1, 1.1))
        found = paired_change(real, filled)
        covered += found.low <= 0.1 <= found.high
        assert found.measurable == (found.low > 0 or found.high < 0)
    assert covered / 2000 == pytest.approx(0.95, abs=0.015)


def test_the_cheapest_strategy_within_the_tolerance_is_recommended():
    real = changed(RESULT.runs["prefill"], accepted_tokens=40, distinct_experts=20.0)
    close = {"tpot_change": change(-0.01, 0.03), "prefilled_tokens": 0}
    exact = changed(real, ttft_ms=5, fidelity="exact", **close)
    synthetic = changed(exact, ttft_ms=9, fidelity="synthetic")

    def best(**fields):
        return cheapest_within(
            {"replay": exact, "random": changed(synthetic, **fields)}, real, 0.05
        )

    assert best() == "random"
    assert best(tpot_change=change(-0.3, -0.1)) == "replay"
    assert best(accepted_tokens=8) == best(distinct_experts=12.0) == "replay"
    assert best(non_finite_logits=1) == best(prefilled_tokens=1) == "replay"
    assert cheapest_within({"replay": exact}, real, 0.001) is None


@pytest.mark.parametrize(
    ("best", "interval", "verdict"),
    [
        ("random", (-0.01, 0.01), "The cheapest strategy within 10% of real prefill is 'random'."),
        (None, (0.2, 0.3), "No strategy measured within 10% of real prefill."),
        (
            None,
            (0.05, 0.3),
            "No strategy measured within 10% of real prefill. "
            "The timing is too noisy to be sure of that: raise --repeats.",
        ),
    ],
)
def test_the_last_line_is_the_verdict(best, interval, verdict):
    filled = changed(RESULT.runs["random"], tpot_change=change(*interval))
    runs = {"prefill": RESULT.runs["prefill"], "random": filled}
    assert report_of(changed(RESULT, runs=runs, recommended=best)).notes[-1] == verdict
