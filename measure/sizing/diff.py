"""What changed from one sizing to another, and whether that fails a limit."""

import math
from typing import Any

from kvfill.errors import KVFillError
from kvfill.measure.results.difference import (
    DiffResult,
    SizeChange,
    Undecided,
    caveats_of_both,
    provenance_notes,
)
from kvfill.measure.results.layout import Column, Report, share, table_of
from kvfill.measure.results.models import Change, differing
from kvfill.measure.sizing import pairs
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sizing.words import money

FIGURES = ("replicas", "devices", "requests_per_s_per_replica", "cost_per_million_tokens")


def diff_sizings(a: SizeResult, b: SizeResult, fail_over: float | None) -> DiffResult:
    """B loses by more devices, by having no answer, or by failing at a load that A held.

    With a given pool it loses by the time that the same requests take.
    """
    is_given = bool(a.provenance.replicas)
    if fail_over is not None and not (b.complete and (a.complete if is_given else a.replicas)):
        side = "A has no number of replicas" if b.complete else "B is not complete"
        raise KVFillError(f"{side}, so B cannot pass: size it again")
    figures: dict[str, Any] = {name: (getattr(a, name), getattr(b, name)) for name in FIGURES}
    change, limit = (
        SizeChange(**figures, over_limit=False),
        math.inf if fail_over is None else fail_over / 100,
    )
    noise = math.expm1(math.hypot(*map(pairs.reach_of_starts, (a, b))))
    if is_given:
        change = change.model_copy(update=pairs.compared(a, b))
        assert change.tpot_change is not None
        loss, least = change.tpot_change.estimate, change.tpot_change.low
    else:
        loss = least = _loss(a, b)
    is_over = loss > limit and least > noise
    result = DiffResult(
        points=[],
        sizing=change.model_copy(update={"over_limit": is_over}),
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
    if change.tpot_change:
        return _report_of_pairs(result, change, change.tpot_change)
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


def _report_of_pairs(result: DiffResult, sizing: SizeChange, change: Change) -> Report:
    columns: list[Column[int]] = [
        Column("result", "", lambda side: "AB"[side]),
        Column("meets the target", "", lambda side: "yes" if sizing.replicas[side] else "no"),
        Column("request TPOT ms", "", lambda side: sizing.tpot_ms[side]),
        Column("preempted", "", lambda side: share(sizing.preempted_share[side])),
    ]
    verdict = "B is slower" if change.estimate > 0 else "B is quicker"
    notes = [
        *provenance_notes(result),
        f"{verdict if change.measurable else 'No change is measurable'}: over the same "
        f"{sizing.paired_requests} requests, the time for a token changed by "
        f"{change.estimate:+.1%} ({change.low:+.1%} to {change.high:+.1%}).",
    ]
    if result.failed:
        notes.append(f"Failed: B is over {result.fail_over:g}% slower.")
    elif result.passed:
        notes.append(f"Passed: B is no more than {result.fail_over:g}% slower.")
    return Report("B against A", table_of(columns, [0, 1], 2), result.warnings, notes)


def _loss(a: SizeResult, b: SizeResult) -> float:
    if not (a.replicas and b.replicas):
        return math.inf
    each_a, each_b = (a.provenance.devices, b.provenance.devices)
    if not (each_a and each_b):
        each_a = each_b = 1
    loss = b.replicas * each_b / (a.replicas * each_a) - 1
    failed = [t.traffic_multiple / t.replicas for t in b.trials if not (t.passed or t.void)]
    if failed:  # Each is a share of the traffic that one replica got.
        least = min((share for share in failed if share > 1 / b.replicas), default=math.inf)
        loss = max(loss, 1 - (least / each_b) / ((a.headroom or 1) / a.replicas / each_a))
    return loss
