"""`load`, `report` and `diff` on results of `size`."""

import json
from pathlib import Path

import pytest

from kvfill import measure
from kvfill.cli.main import main
from tests.support.pools import VirtualPool, steady, write_trace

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
            (folder / f"{name}.json").write_text(result.model_dump_json())
        write_trace(trace, steady(17, 12, 1000, 50))
        result = VirtualPool(ms_per_request=1).size(patch, trace, **usual)
        (folder / "long.json").write_text(result.model_dump_json())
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
    assert len(trial.each_tpot_ms) == len(trial.each_wait_ms) == trial.requests


def test_the_page_has_the_answer_the_trace_and_the_trials_and_keeps_names_as_text(run, folder):
    code, _ = run("report", "quick.json", "--html", "one.html")
    page, (_, shown) = (folder / "one.html").read_text(), run("report", "quick.json")
    for words in ("2 replicas (4 devices) hold the busiest 5 s", "it leaves out prefill"):
        assert (code, words in shown, words in page) == (0, True, True)
    assert "load on a decoder, and its busiest window" in page
    assert "The mean time for a token in each trial" in page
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
