import csv
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfill.cli import console as terminal
from kvfill.cli.console import Table, print_table
from kvfill.measure.backends.provenance import without_secrets
from kvfill.measure.reports.files import Report, write_csv, write_html
from kvfill.measure.sweep import largest_passing, random_prompts
from kvfill.measure.verdict import Change, Outcome, cheapest_within


@given(st.integers(0, 300), st.integers(0, 300))
def test_the_search_finds_the_largest_passing_batch_in_few_trials(answer, most):
    tried = []
    assert largest_passing(lambda n: tried.append(n) or n <= answer, most) == min(answer, most)
    assert len(set(tried)) == len(tried) <= 18
    assert max(tried, default=0) <= max(1, 2 * answer)


def test_every_request_gets_its_own_prompt_and_last_token():
    prompts = random_prompts(512, 8, 500, (0,))
    assert len({prompt[-1] for prompt in prompts}) == len({tuple(p[:-1]) for p in prompts}) == 500


@pytest.mark.parametrize("repeats", [2, 5, 10])
def test_the_interval_covers_the_truth_95_times_in_100(repeats):
    draw, covered = random.Random(0), 0
    for _ in range(2000):
        drift = [draw.uniform(1, 3) for _ in range(repeats)]
        real, filled = ([d * s * draw.lognormvariate(0, 0.05) for d in drift] for s in (1, 1.1))
        change = Change.between(real, filled)
        covered += change.low <= 0.1 <= change.high
        assert change.measurable == (change.low > 0 or change.high < 0)
    assert covered / 2000 == pytest.approx(0.95, abs=0.015)


def test_the_cheapest_strategy_within_the_tolerance_is_recommended():
    real = Outcome(900, 10, 10, None, None, 1.0, 40, 60, 20.0, 0, 999, 0, None)
    close = Change(0.01, -0.01, 0.03, False)
    exact = replace(real, ttft_ms=5, tpot_change=close, prefilled_tokens=0, fidelity="exact")
    synthetic = replace(exact, ttft_ms=9, fidelity="synthetic")

    def best(**changes):
        return cheapest_within(
            {"replay": exact, "random": replace(synthetic, **changes)}, real, 0.05
        )

    assert best() == "random"
    assert best(tpot_change=Change(-0.2, -0.3, -0.1, True)) == "replay"
    assert best(accepted_tokens=8) == best(distinct_experts=12.0) == "replay"
    assert best(non_finite_logits=1) == best(prefilled_tokens=1) == "replay"
    assert cheapest_within({"replay": exact}, real, 0.001) is None


def test_text_stays_text(tmp_path, capsys):
    hostile = "=1+1 <script>[red]x[/red]\x1b[2J"
    table = Table([hostile], [[hostile]])
    write_html(tmp_path / "r.html", Report(hostile, table, [hostile], {hostile: hostile}), {})
    page = (tmp_path / "r.html").read_text()
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") == 7
    write_csv(tmp_path / "r.csv", ["name", "number"], [{"name": hostile, "number": -1}])
    assert list(csv.reader((tmp_path / "r.csv").read_text().splitlines()))[1] == [
        f"'{hostile}",
        "-1",
    ]
    print_table(table)
    assert capsys.readouterr().out.count("[red]x[/red]\\x1b[2J") == 2


def test_provenance_holds_no_token():
    flags = ["--hf-token", "secret", "--hf_token=secret", "--hf-token", "--dtype", "half"]
    assert " ".join(without_secrets(flags)) == (
        "--hf-token REDACTED --hf_token=REDACTED --hf-token --dtype half"
    )


def test_a_table_fits_80_columns_with_no_word_cut(monkeypatch, capsys):
    from kvfill.measure.reports.sweep import HEADINGS

    monkeypatch.setattr(terminal, "UNLIMITED_WIDTH", 80)
    row = [
        "131072",
        "256*",
        "109",
        "12345",
        "9.21",
        *["109"] * 3,
        "8%",
        "1190",
        "5.19",
        "synthetic",
    ]
    print_table(Table(HEADINGS, [row]))
    *headings, shown = capsys.readouterr().out.splitlines()
    assert (shown.split(), len(shown) <= 80) == (row, True)
    assert sorted(" ".join(headings).split()) == sorted(" ".join(HEADINGS).split())
