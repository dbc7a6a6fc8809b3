"""What changed from one sizing to another, and whether that fails a limit."""

import math

from kvfill.errors import KVFillError
from kvfill.measure.results.difference import (
    DiffResult,
    SizeChange,
    Undecided,
    caveats_of_both,
    provenance_notes,
)
from kvfill.measure.results.intervals import start_reach
from kvfill.measure.results.layout import Column, Report, table_of
from kvfill.measure.results.models import differing
from kvfill.measure.sizing.report import money
from kvfill.measure.sizing.result import SizeResult

FIGURES = ("replicas", "devices", "requests_per_s_per_replica", "cost_per_million_tokens")


def diff_sizings(a: SizeResult, b: SizeResult, fail_over: float | None) -> DiffResult:
    """B loses by more devices, by having no answer, or by failing at a load that A held."""
    if fail_over is not None and not (a.replicas and b.complete):
        side = "B is not complete" if a.replicas else "A has no number of replicas"
        raise KVFillError(f"{side}, so B cannot pass: size it again")
    loss, limit = _loss(a, b), math.inf if fail_over is None else fail_over / 100
    noise = math.expm1(math.hypot(*(start_reach(side.provenance.starts) for side in (a, b))))
    is_over = loss > max(limit, noise)
    figures = {name: (getattr(a, name), getattr(b, name)) for name in FIGURES}
    result = DiffResult(
        points=[],
        sizing=SizeChange(**figures, over_limit=is_over),
        provenance=differing([a.provenance, b.provenance]),
        fail_over=fail_over,
        failed=is_over,
        passed=fail_over is not None and loss <= limit,
    ).with_caveats(caveats_of_both(a, b))
    if loss > limit and not is_over:
        doubt = f"B loses by {loss:.1%}, which one start of an engine can against another"
        raise Undecided(f"{doubt}: size both with --starts 3", result)
    return result


def sizings_diff_report(result: DiffResult) -> Report:
    change, notes = result.sizing, provenance_notes(result)
    assert change is not None
    costs = [cost and money(cost) for cost in change.cost_per_million_tokens]
    columns: list[Column[int]] = [
        Column("result", "", lambda side: "AB"[side]),
        Column("replicas", "", lambda side: change.replicas[side] or "none"),
        Column("devices", "", lambda side: change.devices[side]),
        Column("requests/s a replica", "", lambda side: change.requests_per_s_per_replica[side]),
        Column("cost a million", "", lambda side: costs[side]),
    ]
    if result.failed:
        notes.append(
            f"Failed: B needs over {result.fail_over:g}% more devices for the same traffic."
        )
    elif result.passed:
        notes.append(f"Passed: B needs no more than {result.fail_over:g}% more devices.")
    return Report("B against A", table_of(columns, [0, 1]), result.warnings, notes)


def _loss(a: SizeResult, b: SizeResult) -> float:
    if not (a.replicas and b.replicas):
        return math.inf
    each_a, each_b = (a.provenance.devices, b.provenance.devices)
    if not (each_a and each_b):
        each_a = each_b = 1
    loss = b.replicas * each_b / (a.replicas * each_a) - 1
    if a.requests_per_s_per_replica and b.requests_per_s_that_failed:
        held, failed = a.requests_per_s_per_replica / each_a, b.requests_per_s_that_failed / each_b
        loss = max(loss, 1 - failed / held)
    return loss
