from kvfill.cli import console
from kvfill.cli.console import Screen, print_table
from kvfill.measure import Progress
from kvfill.measure.commands import report_of
from kvfill.measure.results.layout import Table
from tests.support.scripted import ScriptedBackend, sweep


def test_text_stays_text(capsys):
    hostile = "[red]x[/red]\x1b[2J"
    print_table(Table([hostile], [[hostile]]))
    assert capsys.readouterr().out.count("[red]x[/red]\\x1b[2J") == 2


def printed_at(width, monkeypatch, capsys):
    monkeypatch.setattr(console, "UNLIMITED_WIDTH", width)
    headings = report_of(sweep(ScriptedBackend())).table.headings
    row = ["131040*", "256*", "109*", "12345", "9.21", "synthetic"]
    print_table(Table(headings, [row], 0))
    *above, shown = capsys.readouterr().out.splitlines()
    assert shown.split() == " ".join(row).split()
    assert sorted(" ".join(above).split()) == sorted(" ".join(headings).split())
    return shown


def test_a_table_fits_80_columns_and_no_width_cuts_a_number(monkeypatch, capsys):
    assert len(printed_at(80, monkeypatch, capsys)) <= 80
    assert len(printed_at(30, monkeypatch, capsys)) > 30


def test_a_log_gets_a_line_as_each_point_ends(capsys):
    with Screen() as screen:
        screen.show(Progress("batch 1, run 1", 0, 2))
        screen.show(Progress("batch 1", 0, 2, sweep(ScriptedBackend())))
        assert capsys.readouterr().err == "batch 1\n"
