import random

import pytest

from kvfill.measure import load
from kvfill.measure.commands import report_of
from kvfill.measure.comparison.verdict import Judge, cheapest_within
from kvfill.measure.results.intervals import paired_change
from kvfill.measure.results.models import Change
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


REAL = changed(
    RESULT.runs["prefill"], acceptance_length=2.0, distinct_experts=20.0, hottest_expert_load=6.0
)
CLOSE = changed(
    REAL,
    tpot_change=change(-0.01, 0.03),
    prefilled_tokens=0,
    fidelity="synthetic",
    repeat_tpot_ms=[1.0] * 5,
)
EXACT = {"fidelity": "exact", "agrees_with_prefill": True}
JUDGE = Judge(REAL, 0.05, is_moe=True)


@pytest.mark.parametrize(
    ("fields", "verdict", "finding"),
    [
        ({}, "within", "decode not measurably different (-1.0% to +3.0%)"),
        ({"tpot_change": change(0.01, 0.03)}, "within", "decode 2.0% too slow (+1.0% to +3.0%)"),
        (
            {"tpot_change": change(-0.14, -0.02)},
            "differs",
            "decode 8.0% too fast (-14.0% to -2.0%)",
        ),
        (
            {"tpot_change": change(-0.04, 0.06)},
            "not_enough_rounds",
            "decode not measurably different (-4.0% to +6.0%); try --repeats 20",
        ),
        (
            {"tpot_change": change(-0.57, 0.76), **EXACT},
            "within",
            "decode not measurably different (-57.0% to +76.0%)",
        ),
        ({"tpot_change": change(0.1, 0.3), **EXACT}, "differs", "decode 20.0% too slow"),
        (
            {"tpot_change": change(-0.5, 0.5), "distinct_experts": 12.0},
            "differs",
            "experts a step 40% lower (12 against 20)",
        ),
        ({"acceptance_length": 2.5}, "differs", "acceptance length 25% higher (2.5 against 2)"),
        ({"hottest_expert_load": 7.5}, "within", "hottest expert's load 25% higher"),
        ({"distinct_experts": None, **EXACT}, "unchecked", "its experts could not be counted"),
        ({"agrees_with_prefill": False}, "differs", "its logprobs are not a real prefill's"),
        ({"non_finite_logits": 2}, "differs", "2 rows of logits are not finite"),
        ({"prefilled_tokens": 7}, "differs", "7 tokens were really prefilled"),
    ],
)
def test_a_verdict_leads_with_what_differs_and_by_how_much(fields, verdict, finding):
    judged = JUDGE.judged(changed(CLOSE, **fields))
    assert judged.verdict == verdict
    assert judged.findings[0].startswith(finding)
    assert judged.within_tolerance == {"within": True, "differs": False}.get(verdict)


def test_a_result_without_verdicts_says_that_noise_was_not_weighed():
    assert "mind the intervals" in report_of(RESULT).notes[0]


def test_the_hottest_expert_decides_under_expert_parallel():
    judge = Judge(REAL, 0.05, is_moe=True, expert_parallel=True)
    assert judge.judged(changed(CLOSE, hottest_expert_load=7.5)).verdict == "differs"


def test_nothing_passes_when_the_real_prefills_experts_were_not_counted():
    uncounted = changed(REAL, distinct_experts=None)
    assert Judge(uncounted, 0.05, is_moe=True).judged(CLOSE).verdict == "unchecked"
    assert Judge(uncounted, 0.05, is_moe=False).judged(CLOSE).verdict == "within"


def test_the_strategy_with_the_least_set_up_is_recommended():
    runs = {
        "replay": changed(CLOSE, ttft_ms=1, **EXACT),
        "real": changed(CLOSE, ttft_ms=2, fidelity="stitched"),
        "constant": changed(CLOSE, ttft_ms=4),
        "random": changed(CLOSE, ttft_ms=3),
    }
    order = []
    while best := cheapest_within({name: JUDGE.judged(run) for name, run in runs.items()}):
        order.append(best)
        runs[best] = changed(runs[best], tpot_change=change(-0.3, -0.1))
    assert order == ["random", "constant", "real", "replay"]


@pytest.mark.parametrize(
    ("interval", "line", "last"),
    [
        (
            (-0.01, 0.01),
            "random is within the tolerance: decode not",
            "The cheapest strategy within 10% of real prefill is 'random'.",
        ),
        ((0.2, 0.3), "random differs: decode 25.0%", "No strategy is within 10% of real prefill."),
        (
            (-0.05, 0.3),
            "random has not had enough rounds: ",
            "No strategy has been shown to be within 10% of real prefill.",
        ),
    ],
)
def test_the_report_ends_with_each_verdict_and_the_recommendation(interval, line, last):
    filled = {"random": Judge(REAL, 0.1).judged(changed(CLOSE, tpot_change=change(*interval)))}
    result = changed(RESULT, runs={"prefill": REAL, **filled}, recommended=cheapest_within(filled))
    *_, of_random, recommendation = report_of(result).notes
    assert of_random.startswith(line)
    assert recommendation == last
