"""`load`, `report` and `diff` on results of `size`."""

import json
from pathlib import Path

import pytest

from kvfill import measure
from kvfill.cli.main import main
from kvfill.measure.results.saving import to_json
from kvfill.measure.sizing.plots import plots_of
from tests.support.pools import VirtualPool, steady, write_trace

RELEASED = Path(__file__).parents[1] / "data/release-0.3.0"
BENCH = Path(__file__).parents[1] / "data/release-0.1.0/bench.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A quick replica holds 10 requests a second, and a slow one 5."""
    folder = tmp_path_factory.mktemp("sizings")
    trace = write_trace(folder / "<b>t.jsonl", steady(17, 12, 100, 50))
    usual = {"max_tpot_ms": 20, "window": 5, "price_per_gpu_hour": 3}
    with pytest.MonkeyPatch.context() as patch:
        for name, ms, more in [("quick", 1, {}), ("slow", 2, {}), ("lax", 1, {"max_tpot_ms": 25})]:
            result = VirtualPool(ms_per_request=ms).size(patch, trace, **usual | more)
            (folder / f"{name}.json").write_text(to_json(result))
        write_trace(trace, steady(17, 12, 1000, 50))
        result = VirtualPool(ms_per_request=1).size(patch, trace, **usual)
        (folder / "long.json").write_text(to_json(result))
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def run(*words):
        return main(list(map(str, words))), " ".join("".join(capsys.readouterr()).split())

    return run


def test_a_result_is_versioned_and_loads_as_it_was(folder):
    saved = json.loads((folder / "quick.json").read_text())
    result = measure.load(folder / "quick.json")
    assert (type(result), result.model_dump(mode="json")) == (measure.SizeResult, saved)
    assert (saved["format_version"], saved["replicas"], saved["devices"]) == (2, 2, 4)
    trial = result.holding_trial
    assert len(trial.each_tpot_ms) == len(trial.each_wait_ms) >= trial.requests


def test_the_page_has_the_answer_the_trace_and_the_trials_and_keeps_names_as_text(run, folder):
    code, _ = run("report", "quick.json", "--html", "one.html")
    page, (_, shown) = (folder / "one.html").read_text(), run("report", "quick.json")
    for words in (
        "2 decode replicas (4 devices) behind a least-loaded router meet a mean of 20 ms a token",
        "leaves out prefill",
        "12.00 an hour, 8,760.00 a month and 3.92 for a million output tokens",
        "Measured with 2 replicas",
        "Estimated with one replica down",
    ):
        assert (code, words in shown, words in page) == (0, True, True)
    assert "the cost against the target" in page
    assert ("&lt;b&gt;t.jsonl" in page, "<b>" in page) == (True, False)


def test_sizings_are_ranked_by_cost_if_they_answer_the_same_question(run):
    code, shown = run("report", "slow.json", "quick.json")
    assert (code, "quick is the cheapest" in shown) == (0, True)


@pytest.mark.parametrize("command", ["report", "diff"])
@pytest.mark.parametrize("other", ["lax.json", "long.json"])
def test_other_traffic_or_another_target_is_refused(command, other, run):
    code, shown = run(command, "quick.json", other)
    assert (code, "different traffic or targets" in shown) == (1, True)


@pytest.mark.parametrize(
    ("before", "after", "code", "words"),
    [
        ("quick.json", "slow.json", 3, "Failed: B needs over 10% more devices"),
        ("slow.json", "quick.json", 0, "Passed"),
        ("quick.json", "quick.json", 0, "Passed"),
        ("quick.json", "lax.json", 1, "sized for different traffic or targets"),
        ("quick.json", BENCH, 1, "cannot be set against each other"),
    ],
)
def test_diff_fails_on_more_devices(before, after, code, words, run):
    exited_with, shown = run("diff", before, after, "--fail-over", 10)
    assert (exited_with, words in shown) == (code, True), shown


def test_what_needs_a_sweep_refuses_a_sizing(run):
    assert "cannot be set against" in run("report", "quick.json", BENCH)[1]
    assert "holds only for its own target" in run("report", "quick.json", "--max-tpot-ms", 9)[1]


def test_the_plot_has_the_statistic_that_is_held_to_the_target(monkeypatch, tmp_path):
    """A short peak breaks the p99, and the mean stays far under the line."""
    trace = write_trace(tmp_path / "t.jsonl", steady(2, 20, 100, 100) + [(10, 100, 10)] * 24)
    settings = {"max_tpot_ms": 20, "window": 20, "percentile": 99}
    result = VirtualPool(ms_per_request=1).size(monkeypatch, trace, **settings)
    failed = result.failing_trial
    assert failed.tpot_ms_mean < 20 < max(moment.held_ms or 0 for moment in failed.moments)
    bars = plots_of(result)["Measured: each trial's p99"].patches
    assert [bar.get_height() > 20 for bar in bars] == [not each.passed for each in result.trials]


def test_a_given_pool_is_compared_request_by_request(run, folder, monkeypatch):
    trace = write_trace(folder / "given.jsonl", steady(17, 30, 100, 50))
    for name, factor, replicas in [("a", 1, 2), ("b", 1.03, 2), ("c", 1.3, 2), ("d", 1, 3)]:
        pool = VirtualPool(step_ms=10 * factor)
        result = pool.size(monkeypatch, trace, max_tpot_ms=20, window=10, replicas=replicas)
        (folder / f"{name}.json").write_text(to_json(result))
    same, slower = (measure.diff(folder / "a.json", folder / f"{x}.json").sizing for x in "ab")
    assert (same.tpot_change.measurable, slower.tpot_change.measurable) == (False, True)
    assert (slower.tpot_change.estimate, slower.paired_requests > 80) == (pytest.approx(0.03), True)
    assert "B is slower: over the same" in run("diff", "a.json", "b.json")[1]
    codes = [run("diff", "a.json", f"{x}.json", "--fail-over", 2)[0] for x in "abcd"]
    assert codes == [0, 1, 3, 1]
    # B is 3% slower, and its interval reaches 4%.
    assert [run("diff", "a.json", "b.json", "--fail-over", x)[0] for x in (3.5, 5)] == [1, 0]


def test_a_sizing_of_the_last_release_prints_and_compares_with_a_new_one(run, folder, monkeypatch):
    old = measure.load(RELEASED / "size.json")
    settings = old.provenance.model_dump(include={"max_tpot_ms", "percentile", "window", "rate"})
    new = VirtualPool().size(monkeypatch, RELEASED / "trace.jsonl", **settings)
    (folder / "new.json").write_text(to_json(new))
    code, shown = run("report", RELEASED / "size.json", "--html", "old.html")
    assert (code, "in the busiest" in run("report", RELEASED / "size.json")[1]) == (0, True), shown
    assert measure.diff(old, folder / "new.json").sizing.replicas == (old.replicas, new.replicas)
