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
from kvfill.measure.sizing.ranking import scope_of
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sizing.words import limit_in_a_table, money

FIGURES = (
    *("replicas", "devices", "requests_per_s_per_replica", "cost_per_million_tokens"),
    "prefix_hit_rate",
)


def diff_sizings(a: SizeResult, b: SizeResult, fail_over: float | None) -> DiffResult:
    """B loses by more devices, by having no answer, or by failing at a load that A held.

    With a given pool it loses by the time that the same requests take.
    """
    if scope_of(a) != scope_of(b):
        roles = f"--role {a.provenance.role} and B --role {b.provenance.role}"
        raise KVFillError(f"A has {roles}, so they are not for the same work")
    is_given = bool(a.provenance.replicas)
    if fail_over is not None and not (b.complete and (a.complete if is_given else a.replicas)):
        side = "A has no number of replicas" if b.complete else "B is not complete"
        raise KVFillError(f"{side}, so B cannot pass: size it again")
    figures: dict[str, Any] = {name: (getattr(a, name), getattr(b, name)) for name in FIGURES}
    figures["decided_by"] = a.deciding_limits, b.deciding_limits
    figures["ttft_ms"] = tuple(side.ttft_ms and side.ttft_ms.mean for side in (a, b))
    change = SizeChange(**figures | (pairs.compared(a, b) if is_given else {}), over_limit=False)
    limit = math.inf if fail_over is None else fail_over / 100
    # For each time: the loss, and the least and the most that it could be.
    losses = {time: (x.estimate, x.low, x.high) for time, x in _changes(change).items()}
    losses = losses or {"tpot": (_loss(a, b),) * 3}
    loss = max(estimate for estimate, _, _ in losses.values())
    most = max(high for _, _, high in losses.values())
    is_over = False
    for time, (estimate, least, _) in losses.items():
        noise = math.expm1(math.hypot(*(pairs.reach_of_starts(side, time) for side in (a, b))))
        is_over |= estimate > limit and least > noise
    result = DiffResult(
        points=[],
        sizing=change.model_copy(update={"over_limit": is_over}),
        provenance=differing([a.provenance, b.provenance]),
        fail_over=fail_over,
        failed=is_over,
        passed=fail_over is not None and most <= limit,
    ).with_caveats(caveats_of_both(a, b))
    if loss > limit and not is_over:
        doubt = f"B loses by {loss:.1%}, which one start of an engine can against another"
        raise Undecided(f"{doubt}: size both with --starts 3", result)
    if most > limit and not is_over:
        doubt = f"the noise could hide a loss of up to {most:.1%}"
        raise Undecided(f"{doubt}: size both with a longer --window", result)
    return result


def sizings_diff_report(result: DiffResult) -> Report:
    change, notes = result.sizing, provenance_notes(result)
    assert change is not None
    if _changes(change):
        return _report_of_pairs(result, change)
    costs = [cost and money(cost) for cost in change.cost_per_million_tokens]
    columns: list[Column[int]] = [
        Column("result", "", lambda side: "AB"[side]),
        Column("replicas", "", lambda side: change.replicas[side] or "none"),
        Column("devices", "", lambda side: change.devices[side]),
        Column("requests/s a replica", "", lambda side: change.requests_per_s_per_replica[side]),
        Column("cost a million", "", lambda side: costs[side]),
        *_prefill_columns(change),
        Column("decided by", "", lambda side: limit_in_a_table(change.decided_by[side])),
    ]
    if result.failed:
        notes.append(
            f"Failed: B needs over {result.fail_over:g}% more devices for the same traffic."
        )
    elif result.passed:
        notes.append(f"Passed: B needs no more than {result.fail_over:g}% more devices.")
    return Report("B against A", table_of(columns, [0, 1]), result.warnings, notes)


def _changes(sizing: SizeChange) -> dict[pairs.Time, Change]:
    changes: dict[pairs.Time, Change | None] = {
        "tpot": sizing.tpot_change,
        "ttft": sizing.ttft_change,
    }
    return {time: change for time, change in changes.items() if change}


def _prefill_columns(sizing: SizeChange) -> list[Column[int]]:
    return [
        Column("TTFT mean ms", "", lambda side: sizing.ttft_ms[side]),
        Column("hits", "", lambda side: share(sizing.prefix_hit_rate[side])),
    ]


def _report_of_pairs(result: DiffResult, sizing: SizeChange) -> Report:
    columns: list[Column[int]] = [
        Column("result", "", lambda side: "AB"[side]),
        Column("meets the target", "", lambda side: "yes" if sizing.replicas[side] else "no"),
        Column("request TPOT ms", "", lambda side: sizing.tpot_ms[side]),
        *_prefill_columns(sizing),
        Column("preempted", "", lambda side: share(sizing.preempted_share[side])),
    ]
    notes = provenance_notes(result)
    for time, change in _changes(sizing).items():
        verdict = "B is slower" if change.estimate > 0 else "B is quicker"
        what = "for a token" if time == "tpot" else "to the first token"
        notes.append(
            f"{verdict if change.measurable else 'No change is measurable'}: over the same "
            f"{sizing.paired_requests} requests, the time {what} changed by "
            f"{change.estimate:+.1%} ({change.low:+.1%} to {change.high:+.1%})."
        )
    if result.failed:
        notes.append(f"Failed: B is over {result.fail_over:g}% slower.")
    elif result.passed:
        notes.append(f"Passed: B is no more than {result.fail_over:g}% slower.")
    return Report("B against A", table_of(columns, [0, 1], 2), result.warnings, notes)


def _loss(a: SizeResult, b: SizeResult) -> float:
    if not (a.replicas and b.replicas):
        return math.inf
    if a.pools and b.pools:  # Each counts by its share of the devices.
        sizes = {role: pool.devices or pool.replicas or 0 for role, pool in a.pools.items()}
        losses = (size * _loss(a.pools[role], b.pools[role]) for role, size in sizes.items())
        return sum(losses) / sum(sizes.values())
    if a.pools or b.pools:
        return (b.devices / a.devices if a.devices and b.devices else b.replicas / a.replicas) - 1
    each_a, each_b = (a.provenance.devices, b.provenance.devices)
    if not (each_a and each_b):
        each_a = each_b = 1
    loss = b.replicas * each_b / (a.replicas * each_a) - 1
    failed = [t.traffic_multiple / t.replicas for t in b.trials if not (t.passed or t.void)]
    if failed:  # Each is a share of the traffic that one replica got.
        least = min((share for share in failed if share > 1 / b.replicas), default=math.inf)
        loss = max(loss, 1 - (least / each_b) / ((a.headroom or 1) / a.replicas / each_a))
    return loss
