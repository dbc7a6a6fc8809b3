"""What changed from one sweep to another, and whether that fails a limit. It needs no vLLM."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from kvfill.errors import KVFillError
from kvfill.measure.caveats import Caveat
from kvfill.measure.results.difference import (
    BatchChange,
    DiffKind,
    DiffResult,
    PointChange,
    Undecided,
    caveats_of_both,
)
from kvfill.measure.results.models import Skipped, differing
from kvfill.measure.sweep.gate import Gate
from kvfill.measure.sweep.result import BenchResult, Point
from kvfill.measure.sweep.target import batch_range
from kvfill.text import counted

# A point's context as it was asked for, its mix and its batch.
Key: TypeAlias = tuple[int, str | None, int]


def diff_sweeps(a: BenchResult, b: BenchResult, fail_over: float | None) -> DiffResult:
    """B can lose in a point's times, in its largest batch, or by a point that it cannot run."""
    if fail_over is not None and b.complete is False:
        raise KVFillError("B is not complete, so it cannot pass: measure it again")
    limit = math.inf if fail_over is None else fail_over / 100
    of_a, of_b, lost = _by_key(a, "A"), _by_key(b, "B"), list(_lost(a, b))
    pairs = [(of_a[key], of_b[key]) for key in of_a if key in of_b]
    if not (pairs or lost):
        raise KVFillError(
            f"the results have no point in common: A has {_listed(list(of_a))}, "
            f"and B has {_listed(list(of_b))}"
        )
    gate, batches = (
        Gate(pairs, a.provenance, b.provenance, limit),
        list(_batch_changes(a, b, limit)),
    )
    is_over = bool(lost) or any(each.over_limit for each in gate.changes)
    is_over |= any(each.over_limit for each in batches)
    doubt = None if is_over or fail_over is None else _why_open(gate, batches, limit)
    result = DiffResult(
        points=gate.changes,
        max_batch=batches,
        lost=lost,
        provenance=differing([a.provenance, b.provenance]),
        fail_over=fail_over,
        failed=fail_over is not None and is_over,
        passed=fail_over is not None and not (is_over or doubt),
    )
    unmatched = _unmatched(of_a, of_b, lost)
    result = result.with_caveats([*_doubts(result, a, b), *unmatched, *caveats_of_both(a, b)])
    if doubt:
        raise Undecided(doubt, result)
    return result


def _why_open(gate: Gate, batches: Sequence[BatchChange], limit: float) -> str | None:
    doubt = f"the noise could hide a loss of over {100 * limit:g}%"
    if gate.open_points:
        return f"{doubt} at {_listed(list(map(_key_of, gate.open_points)))}. {gate.advice()}"
    for each in batches:
        if each.after < each.before * (1 - limit):
            return (
                f"{doubt} in the largest batch at context {each.mix or each.context}, which went "
                f"from {each.before} to {each.after}. Measure both with more --starts"
            )
    return None


def _by_key(result: BenchResult, side: str) -> dict[Key, Point]:
    points: dict[Key, Point] = {}
    for point in result.points:
        if (key := (point.requested_context or point.context, point.mix, point.batch)) in points:
            raise KVFillError(f"{side} has {_listed([key])} twice")
        points[key] = point
    return points


def _lost(a: BenchResult, b: BenchResult) -> Iterator[Skipped]:
    """What A ran to its end, and B tried to and could not."""
    ran = {
        (point.mix or context, point.batch)
        for point in a.points
        for context in (point.context, point.requested_context)
        if not point.preemptions
    }
    preempted = [
        Skipped(context=p.context, mix=p.mix, batch=p.batch, reason="a request was preempted")
        for p in b.points
        if p.preemptions
    ]
    return (each for each in b.skipped + preempted if (each.mix or each.context, each.batch) in ran)


def _batch_changes(a: BenchResult, b: BenchResult, limit: float) -> Iterator[BatchChange]:
    if a.provenance.target != b.provenance.target:
        return
    of_b = {found.mix or found.context: found for found in b.max_batch}
    for before in a.max_batch:
        if after := of_b.get(before.mix or before.context):
            (a_low, a_high), (b_low, b_high) = batch_range(before, a), batch_range(after, b)
            measurable = b_high < a_low or a_high < b_low
            yield BatchChange(
                context=before.context,
                mix=before.mix,
                before=before.batch,
                after=after.batch,
                measurable=measurable,
                over_limit=b_high < a_low and 1 - after.batch / before.batch > limit,
            )


def _doubts(result: DiffResult, a: BenchResult, b: BenchResult) -> Iterator[Caveat]:
    lone = [_key_of(point) for point in result.points if not point.change]
    if lone:
        yield DiffKind.NOT_JUDGED(points=_listed(lone))
    targets = [side.provenance.target for side in (a, b)]
    if targets[0] != targets[1]:
        yield DiffKind.OTHER_TARGET(one=targets[0] or "no target", other=targets[1] or "no target")


def _unmatched(
    of_a: dict[Key, Point], of_b: dict[Key, Point], lost: Sequence[Skipped]
) -> Iterator[Caveat]:
    said = {(each.context, each.mix, each.batch) for each in lost}
    for side, ours, theirs in (("A", of_a, of_b), ("B", of_b, of_a)):
        if only := [key for key in ours if key not in theirs and key not in said]:
            count = counted(len(only), "point")
            yield DiffKind.UNMATCHED_POINTS(side=side, count=count, points=_listed(only))


def _key_of(point: PointChange) -> Key:
    return point.context, point.mix, point.batch


def _listed(keys: Sequence[Key], most: int = 4) -> str:
    names = [
        f"batch {batch} at context {f'{mix} (mean {context})' if mix else context}"
        for context, mix, batch in keys[:most]
    ]
    more = f" and {len(keys) - most} more" if len(keys) > most else ""
    return ", ".join(names) + more or "none"
