"""The answer that several results give together."""

import pytest

from kvfill.cli.main import main
from kvfill.measure.sweep.plots import sweep_plots
from kvfill.measure.sweep.starts import over_starts
from tests.support.scripted import ScriptedBackend, sweep


def deployment(step_ms, slope=1.0, devices=1, **settings):
    backend = ScriptedBackend(lambda batch: step_ms + slope * batch, fits=64)
    return sweep(backend, provenance={"devices": devices}, **settings)


@pytest.fixture
def report(tmp_path, capsys):
    def report(*flags, **results):
        for name, result in results.items():
            (tmp_path / f"{name}.json").write_text(result.model_dump_json())
        assert main(["report", *(str(tmp_path / f"{n}.json") for n in results), *flags]) == 0
        return capsys.readouterr().out

    return report


def test_a_result_that_was_run_with_no_target_is_judged_by_the_others(report, tmp_path):
    results = {"searched": deployment(5, max_tpot_ms=16.5), "grid": deployment(2, batches=[11, 30])}
    report("--html", str(tmp_path / "r.html"), **results)
    assert "grid is the best. It makes 846 tokens/s" in (tmp_path / "r.html").read_text()
    *_, note, headline = report(**results).splitlines()
    assert headline == (
        "With contexts of 8 tokens and under 16.5 ms a token, grid is the best. It makes 846 "
        "tokens/s for each device, with 11 users who each get a token every 13.0 ms on average. "
        "That is 23% more than searched."
    )
    assert note.startswith("Only the batches that grid happened to measure are judged")


def test_a_new_target_judges_afresh_and_names_what_it_leaves_out(report):
    printed = report(
        *("--max-tpot-ms", "8"),
        a=deployment(5, batches=[2, 8], max_tpot_ms=30),
        slow=deployment(9),
        other=deployment(1, contexts=[16]),
        unknown=deployment(1, devices=None),
    )
    assert "under 8 ms a token, a is the best. It makes 286 tokens/s" in printed
    assert "slow is left out: none of its batches stays under 8 ms a token." in printed
    assert "At context 8, other is left out: it has no point there." in printed
    assert "unknown is left out: its number of devices is unknown." in printed


def test_a_percentile_that_one_lacks_is_named(report):
    a, b = deployment(5, max_tpot_ms=9, percentile=95), deployment(1, batches=[4])
    assert "b is left out: its p95 was not measured." in report(a=a, b=b)


def test_what_noise_could_swap_is_a_tie(report):
    def noisy(*levels):
        times = iter([1, *levels])
        return sweep(ScriptedBackend(lambda batch: next(times)), provenance={"devices": 1})

    printed = report(a=noisy(10, 10.2, 9.8), b=noisy(10.1, 10.3, 9.9), c=noisy(13, 13.1, 13.2))
    assert "a and b tie, within the noise" in printed
    rows = [line.split() for line in printed.splitlines()[-4:-1]]
    assert [row[1:-5] for row in rows] == [["1", "(tie)", "a"], ["1", "(tie)", "b"], ["3", "c"]]


def test_what_another_start_could_swap_is_a_tie(report):
    def starts(count, level):
        each = [deployment(level * (1 + n / 1000), slope=0) for n in range(count)]
        return over_starts(each) if count > 1 else each[0]

    assert "a and b tie" in report(a=starts(1, 10), b=starts(1, 10.4))
    assert "a is the best" in report(a=starts(1, 10), b=starts(1, 11))
    assert "a is the best" in report(a=starts(3, 10), b=starts(3, 10.4))


def test_it_says_where_another_one_wins(report):
    settings = {"batches": [1, 2, 16], "max_tpot_ms": 30}
    printed = report(plain=deployment(6, 0.5, **settings), deep=deployment(2, 1, **settings))
    assert "plain is the best" in printed
    assert "deep is quicker than plain at batch 1 and 2: 3.00 ms a token against 6.50" in printed


def test_the_terminals_table_is_narrow_and_has_the_interval_beside_its_value(report):
    headings, row = report(a=deployment(5)).splitlines()[1:3]
    assert headings.split() == "context batch TPOT ms tok/s tok/s user KV".split()  # noqa: SIM905
    assert row.split() == ["8", "1", "6.00", "±", "0.00", "167", "167", "synthetic"]


def test_plots_show_a_lone_percentile_and_only_join_the_frontier():
    lone = deployment(5, percentile=90)
    by_batch, _ = sweep_plots({"a": lone}, None).drawn.values()
    (tail,) = (line for line in by_batch.lines if line.get_ls() == ":" and len(line.get_xdata()))
    assert tail.get_marker() != "None"

    stairs = ScriptedBackend(lambda batch: {1: 5, 16: 12.8, 17: 17.1, 24: 17.7}[batch], fits=24)
    _, throughput = sweep_plots({"a": sweep(stairs, batches=[1, 16, 17, 24])}, None).drawn.values()
    joined, beaten = throughput.lines
    assert joined.get_xdata() == pytest.approx([1000 / 5, 1000 / 12.8, 1000 / 17.7])
    assert (beaten.get_ls(), beaten.get_xdata()) == ("None", pytest.approx([1000 / 17.1]))
