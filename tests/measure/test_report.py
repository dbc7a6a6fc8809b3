"""`kvfill report`: its pages and its exports."""

import base64
import html
import json
import re
import subprocess
import sys
from argparse import ArgumentParser
from xml.etree import ElementTree

import pytest

from kvfill.cli.main import main
from kvfill.measure import load
from kvfill.measure.commands import report_of
from kvfill.measure.comparison.plots import comparison_plots
from kvfill.measure.results.models import Target
from kvfill.measure.sweep.columns import steps_table
from kvfill.measure.sweep.plots import sweep_plots
from tests.support.scripted import RELEASED, ScriptedBackend, sweep

HOSTILE = "_<script>$\\x$ 中\x1b"


def deployment(devices, step_ms, data_parallel_size=1, **settings):
    """A step takes `step_ms`, and 1 ms more for each request."""
    provenance = {"devices": devices, "kv_cache_tokens": 10_000}
    provenance["data_parallel_size"] = data_parallel_size
    settings = {"contexts": [64, 512], "batches": [1, 4], "max_tpot_ms": 15.5} | settings
    return sweep(ScriptedBackend(lambda batch: step_ms + batch), provenance=provenance, **settings)


@pytest.fixture
def report(tmp_path, capsys):
    def report(results, *flags, code=0):
        for name, result in results.items():
            (tmp_path / f"{name}.json").write_text(result.model_dump_json())
        paths = [str(tmp_path / f"{name}.json") for name in results]
        assert main(["report", *paths, *map(str, flags)]) == code
        return "".join(capsys.readouterr())

    return report


def images_of(page):
    return [base64.b64decode(each) for each in re.findall(r'base64,([^"]*)', page)]


def opening_of(page):
    return html.unescape(re.search(r'</h1>\s*<ul class="answers"><li>(.*?)</li>', page)[1])


def test_a_page_opens_with_the_answer(report, tmp_path):
    report({"a": deployment(2, 5)}, "--html", path := tmp_path / "r.html")
    assert (
        "holds 10 users under 15.5 ms a token. Each gets a token every 15.0 ms on average, which "
        "makes 667 tokens/s in all, or 333 for each of 2" in opening_of(path.read_text())
    )
    report({"a": deployment(2, 5, max_tpot_ms=None)}, "--html", path)
    assert "222 tokens/s for each device, with 4 users" in opening_of(path.read_text())


def test_several_are_ranked_for_each_device_and_their_names_stay_text(report, tmp_path):
    results = {"wide": deployment(4, 2), HOSTILE: deployment(1, 10), "twin": deployment(1, 10)}
    report(results, "--html", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert f"{HOSTILE} makes 333 tokens/s for each device, with 5 users" in opening_of(page)
    assert f"{HOSTILE} and twin tie, within the noise." in opening_of(page)
    assert "<script>" not in page
    assert re.search(r"What differs.*>devices</th>.*?>4</td>.*?>1</td>", page, re.S)
    assert len(images_of(page)) == 6
    for image in images_of(page):
        assert "_<script>$\\x$ 中\\x1b" in ElementTree.fromstring(image).itertext()


def test_the_plots_hold_the_points_their_intervals_and_the_target():
    noisy = deployment(2, 5, percentile=99)
    noisy.points[0] = noisy.points[0].model_copy(update={"tpot_ms_low": 5.5, "tpot_ms_high": 7})
    by_batch, throughput, by_context = sweep_plots({"a": noisy}, Target(15.5)).drawn.values()
    assert by_batch.collections[0].get_segments()[0].tolist() == [[1, 5.5], [1, 7]]
    assert list(by_batch.lines[-1].get_ydata()) == [15.5, 15.5]
    assert throughput.lines[0].get_xydata()[1] == pytest.approx([1000 / 9, 4000 / 9 / 2])
    assert (by_context.get_xscale(), list(by_context.lines[0].get_xdata())) == ("log", [64, 512])


def test_every_column_has_a_meaning():
    result = sweep(ScriptedBackend(drafts=3, accepts=1), max_tpot_ms=9, percentile=99.9)
    every = {"device_step_ms": 1, "cache_usage": 0.5, "tokens_per_s_per_device": 1}
    result.points[0] = result.points[0].model_copy(update=every)
    for table in (report_of(result).table, steps_table(result), report_of(deployment(2, 5)).table):
        assert all(table.meanings[heading].endswith(".") for heading in table.headings)


def test_old_empty_and_other_results_are_drawn_too(report, tmp_path):
    old, empty = load(RELEASED / "bench.json"), deployment(1, 5, contexts=[8192])
    path = tmp_path / "r.html"
    report({"old": old, "empty": empty, "new": deployment(1, 5)}, "--html", path)
    assert "The throughput of old, whose number of devices is unknown." in path.read_text()
    for result, plots in ((old, 3), (empty, 0), (load(RELEASED / "compare.json"), 2)):
        report({"one": result}, "--html", path)
        assert len(images_of(path.read_text())) == plots
    assert "TPOT ms" in report({"old": old})


def test_mistakes_lose_nothing(report, tmp_path):
    results = {"a": deployment(1, 5)}
    assert "cannot be written" in report(results, "--html", tmp_path / "a.json", code=1)
    assert load(tmp_path / "a.json") == results["a"]
    assert "go together" in report(results, "--export", "vllm", code=1)
    assert "`bench` and `compare`" in report(
        results | {"c": load(RELEASED / "compare.json")}, code=1
    )


def test_it_needs_neither_vllm_nor_torch(tmp_path):
    code = "import sys; sys.modules.update(torch=None, vllm=None); import kvfill.cli.main as m"
    file = RELEASED / "bench.json"
    for words in (["report", file, "--html", tmp_path / "r.html"], ["diff", file, file]):
        subprocess.run([sys.executable, "-c", f"{code}; sys.exit(m.main())", *words], check=True)


def test_vllms_own_plotting_reads_the_export(report, tmp_path, monkeypatch):
    from vllm.benchmarks.sweep import plot_pareto

    results = {"a": deployment(1, 5), "b": deployment(8, 2, data_parallel_size=2)}
    report(results, "--export", "vllm", "--out", out := tmp_path / "export")
    drawn = []
    frontier = plot_pareto._pareto_frontier
    monkeypatch.setattr(
        plot_pareto, "_pareto_frontier", lambda df, *by: drawn.append(df) or frontier(df, *by)
    )
    parser = plot_pareto.SweepPlotParetoArgs.add_cli_args(ArgumentParser())
    plot_pareto.main(parser.parse_args([str(out / "context-512")]))
    assert (out / "context-512/pareto/PARETO.png").stat().st_size > 1000
    points = [p for result in results.values() for p in result.points if p.context == 512]
    assert list(drawn[0].tokens_per_user) == pytest.approx(
        [p.tokens_per_s_per_user for p in points]
    )
    assert list(drawn[0].tokens_per_gpu) == pytest.approx(
        [p.tokens_per_s_per_device for p in points]
    )
    again = report({"a": deployment(1, 5, contexts=[64])}, "--export", "vllm", "--out", out)
    assert "context-512/summary.json is not of this export" in again


def test_dynamos_planner_gets_each_point_back(report, tmp_path):
    result = deployment(4, 5, data_parallel_size=2, max_tpot_ms=None)
    report({"a": result}, "--export", "dynamo", "--out", tmp_path / "profile")
    profile = json.loads((tmp_path / "profile/decode_raw_data.json").read_text())
    assert profile == {
        "max_kv_tokens": 20_000,
        "y_context_length": [80, 80, 528, 528],
        "x_kv_usage": pytest.approx([0.004, 0.016, 0.0264, 0.1056]),
        "z_itl": pytest.approx([6, 9, 6, 9]),
        "z_thpt_per_gpu": pytest.approx([1000 / 24, 1000 / 9] * 2),
    }
    flags = ["--export", "dynamo", "--out", tmp_path / "d.json"]
    assert "5 or more points" in report({"a": deployment(1, 5, contexts=[64])}, *flags)
    assert "differ in devices" in report({"a": result, "b": deployment(1, 5)}, *flags, code=1)
    assert "lacks one" in report({"old": load(RELEASED / "bench.json")}, *flags, code=1)


def test_dynamo_gets_the_engines_step_and_not_a_tokens_time(report, tmp_path):
    def exported(result):
        report({"a": result}, "--export", "dynamo", "--out", tmp_path / "d.json")
        profile = json.loads((tmp_path / "d.json").read_text())
        return *profile["z_itl"], *profile["z_thpt_per_gpu"]

    described = {"devices": 1, "kv_cache_tokens": 10_000}
    result = sweep(ScriptedBackend(lambda batch: 6, drafts=3, accepts=2), provenance=described)
    assert (result.points[0].tpot_ms, *exported(result)) == pytest.approx((2, 6, 500))
    result.points[0] = result.points[0].model_copy(update={"engine_step_ms": 4})
    assert exported(result)[0] == 4  # behind a front end that lags


@pytest.mark.parametrize(
    ("batches", "ranks", "words"),
    [([1, 2, 4], 1, []), ([1, 4], 1, ["5 or more points"]), ([1, 2, 4], 2, ["with data parallel"])],
)
def test_a_profile_that_dynamo_would_not_use_is_warned_of(batches, ranks, words, report, tmp_path):
    result = deployment(2, 5, data_parallel_size=ranks, batches=batches, max_tpot_ms=None)
    said = report({"a": result}, "--export", "dynamo", "--out", tmp_path)
    assert [each for each in ("5 or more points", "with data parallel") if each in said] == words


def test_a_comparison_of_experts_draws_them_against_real_prefill():
    result = load(RELEASED / "compare.json")
    for number, (name, run) in enumerate(result.runs.items()):
        experts = {"distinct_experts": 20.0 - number, "hottest_expert_load": 2.0 + number}
        result.runs[name] = run.model_copy(update=experts)
    *_, distinct, hottest = comparison_plots(result).values()
    assert [bar.get_width() for bar in distinct.containers[0]][:2] == [20, 19]
    assert list(hottest.lines[0].get_xdata()) == [2, 2]
