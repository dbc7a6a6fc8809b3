"""Puts the difference between two sweeps into a table and words."""

from collections.abc import Iterator

from kvfill.measure.results.difference import DiffResult, PointChange, provenance_notes
from kvfill.measure.results.layout import Column, Report, listed, table_of
from kvfill.measure.results.models import Change
from kvfill.text import counted

WIDEST_SHOWN = 10  # An interval that reaches +1000% says nothing.


def _changes(point: PointChange) -> dict[str, Change]:
    named = {"TPOT": point.change, "mean": point.mean_change, "percentile": point.percentile_change}
    return {name: change for name, change in named.items() if change}


def _change(change: Change | None) -> str | None:
    if change is None:
        return None
    is_shown = change.measurable or change.high <= WIDEST_SHOWN
    interval = f" ({change.low:+.1%} to {change.high:+.1%})" if is_shown else ""
    return f"{change.estimate:+.1%}{interval}"


def _estimate(change: Change | None) -> str | None:
    return f"{change.estimate:+.1%}" if change else None


def _verdict_of(point: PointChange) -> str:
    changes = _changes(point).values()
    if not point.change:
        return "not judged"
    if point.over_limit:
        return "over the limit"
    if any(change.low > 0 for change in changes):
        return "slower"
    if any(change.high < 0 for change in changes):
        return "faster"
    return "too noisy to tell" if point.change.high > WIDEST_SHOWN else "within noise"


COLUMNS: list[Column[PointChange]] = [
    Column("context", "", lambda point: point.mix or point.context),
    Column("batch", "", lambda point: point.batch),
    Column("A TPOT ms", "", lambda point: point.before_ms),
    Column("B TPOT ms", "", lambda point: point.after_ms),
    Column("change", "", lambda p: _change(p.change) or f"{p.after_ms / p.before_ms - 1:+.1%}"),
    Column("mean", "", lambda point: _estimate(point.mean_change)),
    Column("percentile", "", lambda point: _estimate(point.percentile_change)),
    Column(
        "at most",
        "",
        lambda p: None if p.at_most is None else f"{min(p.at_most, WIDEST_SHOWN):+.1%}",
    ),
    Column("B is", "", _verdict_of),
]


def sweeps_diff_report(result: DiffResult) -> Report:
    notes = provenance_notes(result)
    for each in result.lost:
        where = f"batch {each.batch} at context {each.mix or each.context}"
        notes.append(f"Only A could run {where}: {each.reason}.")
    for found in (found for found in result.max_batch if found.before != found.after):
        noise = "" if found.measurable else ", which is within the noise"
        notes.append(
            f"The largest batch under the target at context {found.mix or found.context} went "
            f"from {found.before} to {found.after}{noise}."
        )
    table = table_of(COLUMNS, result.points, text_columns=0)
    return Report("B against A", table, result.warnings, [*notes, _verdict(result)])


def _verdict(result: DiffResult) -> str:
    verdicts = [_verdict_of(point) for point in result.points if point.change]
    total = counted(len(verdicts), "point")
    if result.failed:
        return f"Failed: B {listed(list(_failures(result, total)))}."
    if not verdicts:
        return "No point could be judged."
    if result.fail_over is None:
        slower, faster = verdicts.count("slower"), verdicts.count("faster")
        return f"Of {total}, B is measurably slower at {slower} and faster at {faster}."
    if result.passed:
        return f"Passed: over {total}, B loses by no more than {result.fail_over:g}%."
    return f"Undecided: B has not been shown to be within {result.fail_over:g}% of A."


def _failures(result: DiffResult, total: str) -> Iterator[str]:
    if over := sum(point.over_limit for point in result.points):
        yield f"is over {result.fail_over:g}% slower at {over} of {total}"
    for found in (found for found in result.max_batch if found.over_limit):
        yield f"holds {counted(found.after, 'user')} where A held {found.before}"
    if result.lost:
        yield f"cannot run {counted(len(result.lost), 'point')} that A ran"
