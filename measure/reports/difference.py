"""Puts the difference between two sweeps into a table and words."""

from kvfill.measure.reports.layout import Report, Table, figure, shown
from kvfill.measure.results.models import DiffResult, PointChange
from kvfill.text import counted

HEADINGS = ("context", "batch", "A TPOT ms", "B TPOT ms", "change", "95% CI", "B is")
WIDEST_SHOWN = 10  # An interval that reaches +1000% says nothing.


def difference_report(result: DiffResult) -> Report:
    notes = [f"{name}: {shown(a)} -> {shown(b)}" for name, (a, b) in result.provenance.items()]
    notes = [*(notes or ["Nothing differs in provenance."]), _verdict(result)]
    table = Table(HEADINGS, [_row(point) for point in result.points], text_columns=0)
    return Report("B against A", table, result.warnings, notes)


def _row(point: PointChange) -> list[str]:
    change, interval, verdict = point.change, "-", "not judged"
    if change:
        direction = "slower" if change.estimate > 0 else "faster"
        verdict = direction if change.measurable else "within noise"
        interval = f"{change.low:+.1%} to {change.high:+.1%}"
        if not change.measurable and change.high > WIDEST_SHOWN:
            interval, verdict = "-", "too noisy to tell"
    return [
        *(str(point.mix or point.context), str(point.batch)),
        *(figure(point.before_ms), figure(point.after_ms)),
        f"{point.after_ms / point.before_ms - 1:+.1%}",
        interval,
        "over the limit" if point.over_limit else verdict,
    ]


def _verdict(result: DiffResult) -> str:
    changes = [point.change for point in result.points if point.change]
    total = counted(len(changes), "point")
    if not changes:
        return "No point could be judged."
    if result.fail_over is None:
        slower = sum(change.low > 0 for change in changes)
        faster = sum(change.high < 0 for change in changes)
        return f"Of {total}, B is measurably slower at {slower} and faster at {faster}."
    over = sum(point.over_limit for point in result.points)
    return (
        f"{'Failed' if over else 'Passed'}: B is measurably slower, and by over "
        f"{result.fail_over:g}%, at {over or 'none'} of {total}."
    )
