import json
import random

import pytest

from kvfill.cli.main import main
from kvfill.measure import KVFillError, diff, load
from kvfill.measure.results.intervals import students_t
from tests.support.noise import TEMPLATE, failure_rate, result_of, spiky
from tests.support.scripted import RELEASED, ScriptedBackend, sweep

QUIET = [9.99, 10.0, 10.01]


def scaled(factor, times=QUIET):
    return [factor * each for each in times]


@pytest.fixture
def command(tmp_path, capsys):
    def command(a, b, *flags):
        for name, result in (("a", a), ("b", b)):
            (tmp_path / f"{name}.json").write_text(result.model_dump_json())
        code = main(["diff", str(tmp_path / "a.json"), str(tmp_path / "b.json"), *map(str, flags)])
        return code, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize(
    ("degrees", "risk", "published"),
    [
        (1, 0.05, 12.706),
        (2, 0.001, 31.599),
        (4, 0.01, 4.604),
        (29, 0.05, 2.045),
        (120, 0.001, 3.373),
    ],
)
def test_students_t_agrees_with_the_tables(degrees, risk, published):
    assert students_t(degrees, risk) == pytest.approx(published, rel=5e-4)


def test_the_interval_is_students_for_equal_noise():
    # The logarithms have a deviation of 0.0010, so 2.776 * 0.0010 * sqrt(2 / 3) either way.
    starts = {"provenance": TEMPLATE.provenance.model_copy(update={"starts": 3})}
    change = diff(result_of([QUIET], **starts), result_of([scaled(1.1)], **starts)).points[0].change
    assert change.estimate == pytest.approx(0.1)
    assert (change.low, change.high) == pytest.approx((0.09751, 0.10250), abs=1e-5)


@pytest.mark.parametrize(
    ("after", "flags", "code", "words"),
    [
        (scaled(1.2), ["--fail-over", "10"], 3, "over the limit"),
        (scaled(1.2), [], 0, "measurably slower at 1 and faster at 0"),
        (scaled(1.03), ["--fail-over", "10%"], 0, "Passed"),
        (scaled(1.07), ["--fail-over", "10%"], 1, "use --starts 3"),
        ([5, 10, 90], [], 0, "too noisy to tell"),
        (scaled(0.5), ["--fail-over", "0"], 0, "faster"),
        ([9, 12, 16], ["--fail-over", "10"], 1, "could hide a loss of over 10% at batch 2"),
    ],
)
def test_each_verdict_and_its_exit_code(after, flags, code, words, command):
    done, printed = command(result_of([QUIET, QUIET]), result_of([QUIET, after]), *flags)
    assert (done, words in printed) == (code, True), printed


def test_a_much_noisier_side_raises_no_more_false_alarms():
    assert failure_rate(random.Random(0), 200, 100, sigmas=(0.01, 0.12)) < 0.05


@pytest.mark.parametrize(
    "case",
    [{}, {"noise": spiky}, {"repeats": (10, 10)}, {"repeats": (10, 3), "sigmas": (0.03, 0.12)}],
    ids=str,
)
def test_false_alarms_stay_under_5_percent_over_a_whole_grid(case):
    assert failure_rate(random.Random(0), 400, 24, **case) < 0.05
    assert failure_rate(random.Random(0), 20, 24, slowdown=2, **case) == 1


def test_what_cannot_be_judged_is_no_pass(command):
    a, b = (sweep(ScriptedBackend(), contexts=[context]) for context in (8, 16))
    code, printed = command(a, b)
    assert (code, "A has batch 1 at context 8, and B has batch 1 at context 16" in printed) == (
        1,
        1,
    )
    code, printed = command(result_of([[10]]), result_of([[40]]), "--fail-over", 5)
    assert (code, "--repeats" in printed) == (1, True)
    assert "+300.0%" in command(result_of([[10]]), result_of([[40]]))[1]
    with pytest.raises(KVFillError, match="`bench` and `compare`"):
        diff(a, RELEASED / "compare.json")
    with pytest.raises(KVFillError, match="must be above 0"):
        diff(result_of([[0, 1]]), a)


def test_a_mix_is_not_matched_with_one_length_of_its_mean():
    mixed = result_of([QUIET])
    mixed.points[0] = mixed.points[0].model_copy(update={"mix": "50..150"})
    with pytest.raises(KVFillError, match="no point in common"):
        diff(result_of([QUIET]), mixed)


def test_it_shows_provenance_warnings_and_points_that_no_longer_fit(command, tmp_path):
    a = sweep(ScriptedBackend(), batches=[1, 12], max_tpot_ms=9)
    changed = {"vllm": "0.35.0\x1b[2J", "date": "later"}
    b = sweep(ScriptedBackend(fits=4), provenance=changed, batches=[1, 12], max_tpot_ms=9)
    b = b.model_copy(update={"warnings": ["It is odd."], "complete": False})
    _, printed = command(a, b, "--json", tmp_path / "d.json")
    assert "vllm: 0.32.0 -> 0.35.0\\x1b[2J" in printed
    for words in (
        "Only A could run batch 12",
        "from 15 to 4",
        "B: It is odd.",
        "B is not complete",
    ):
        assert words in printed
    assert list(json.loads((tmp_path / "d.json").read_text())["provenance"]) == ["vllm"]
    assert command(a, b, "--json", tmp_path / "a.json")[0] == 1
    assert load(tmp_path / "a.json") == a


def test_released_files_are_judged_by_the_range_of_their_repeats():
    assert not diff(RELEASED / "bench.json", RELEASED / "bench.csv", 0).failed
    slower = [point.model_copy(update={"tpot_ms": 4 * point.tpot_ms}) for point in TEMPLATE.points]
    assert diff(TEMPLATE, TEMPLATE.model_copy(update={"points": slower}), 10).failed
    assert any("format 1" in each for each in diff(TEMPLATE, result_of([QUIET])).warnings)
