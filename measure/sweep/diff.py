"""What changed from one sweep to another. It needs neither vLLM nor torch."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from kvfill.errors import KVFillError
from kvfill.measure.results.load import load_sweep
from kvfill.measure.results.models import BenchResult, Change, DiffResult, Point, PointChange
from kvfill.measure.results.provenance import differing
from kvfill.measure.stats.intervals import Sample, unpaired_changes
from kvfill.text import counted

# A point's context as it was asked for, its mix and its batch.
Key: TypeAlias = tuple[int, str | None, int]


def diff(
    before: str | Path | BenchResult,
    after: str | Path | BenchResult,
    fail_over: float | None = None,
) -> DiffResult:
    """It has `failed` if a point's TPOT rose measurably, and by more than `fail_over` percent."""
    if fail_over is not None and not 0 <= fail_over < math.inf:
        raise KVFillError(f"the limit must be a percentage of 0 or more, not {fail_over}")
    a, b = load_sweep(before), load_sweep(after)
    of_a, of_b = _by_key(a, "A"), _by_key(b, "B")
    if not (keys := [key for key in of_a if key in of_b]):
        raise KVFillError(
            f"the results have no point in common: A has {_listed(list(of_a))}, "
            f"and B has {_listed(list(of_b))}"
        )
    samples = {
        key: (first, second)
        for key in keys
        if (first := _sample(of_a[key], a)) and (second := _sample(of_b[key], b))
    }
    if fail_over is not None and not samples:
        raise KVFillError(
            "one repeat cannot tell a slowdown from noise: measure both with --repeats 3 or more"
        )
    changes = dict(zip(samples, unpaired_changes(list(samples.values())), strict=True))
    points = [_point_change(of_a[key], of_b[key], changes.get(key), fail_over) for key in keys]
    return DiffResult(
        points=points,
        provenance=differing([a.provenance, b.provenance]),
        fail_over=fail_over,
        failed=any(point.over_limit for point in points),
        warnings=[*_doubts(points, fail_over), *_gaps(a, b, of_a, of_b), *_inherited(a, b)],
    )


def _by_key(result: BenchResult, side: str) -> dict[Key, Point]:
    points: dict[Key, Point] = {}
    for point in result.points:
        if (key := (point.requested_context or point.context, point.mix, point.batch)) in points:
            raise KVFillError(f"{side} has {_listed([key])} twice")
        points[key] = point
    return points


def _sample(point: Point, result: BenchResult) -> Sample | None:
    if len(logs := [math.log(ms) for ms in point.repeat_tpot_ms]) > 1:
        return Sample(point.tpot_ms, statistics.fmean(logs), statistics.variance(logs), len(logs))
    if point.spread is None or (size := result.provenance.repeats) < 2:
        return None
    # Format 1 has only the range of the repeats. This is the most variance that it allows.
    variance = (point.spread / 2) ** 2 * size / (size - 1)
    return Sample(point.tpot_ms, math.log(point.tpot_ms), variance, size)


def _point_change(a: Point, b: Point, change: Change | None, limit: float | None) -> PointChange:
    return PointChange(
        context=a.context,
        mix=a.mix,
        batch=a.batch,
        before_ms=a.tpot_ms,
        after_ms=b.tpot_ms,
        change=change,
        over_limit=bool(
            change and limit is not None and change.measurable and change.estimate > limit / 100
        ),
    )


def _doubts(points: list[PointChange], limit: float | None) -> Iterator[str]:
    if lone := [_key_of(point) for point in points if not point.change]:
        yield f"One repeat gives no interval, so these are not judged: {_listed(lone)}."
    if any(point.change and point.change.measurable for point in points):
        yield (
            "The intervals cover the noise within each run, and not what differs from one run to "
            "the next. To see that, diff two runs of one configuration."
        )
    if limit is not None:
        passed = [point for point in points if not point.over_limit]
        if unsure := [_key_of(p) for p in passed if p.change and p.change.high > limit / 100]:
            yield (
                f"The noise could hide a slowdown of over {limit:g}% at {_listed(unsure)}. "
                "Measure with more --repeats."
            )


def _gaps(
    a: BenchResult, b: BenchResult, of_a: dict[Key, Point], of_b: dict[Key, Point]
) -> Iterator[str]:
    for side, ours, other, theirs in (("A", of_a, b, of_b), ("B", of_b, a, of_a)):
        if only := [key for key in ours if key not in theirs]:
            yield f"Only {side} has {counted(len(only), 'point')}: {_listed(only)}."
        for skipped in other.skipped:
            if (key := (skipped.context, skipped.mix, skipped.batch)) in ours:
                yield f"Only {side} could run {_listed([key])}: {skipped.reason}."
    found = {(each.context, each.mix): each for each in b.max_batch}
    for first in a.max_batch:
        if (second := found.get((first.context, first.mix))) and second.batch != first.batch:
            yield (
                f"The largest batch under the target at context {first.mix or first.context} "
                f"went from {first.batch} to {second.batch}."
            )


def _inherited(a: BenchResult, b: BenchResult) -> Iterator[str]:
    if (a.format_version == 1) != (b.format_version == 1):
        yield "One result is of format 1, whose steps include output processing, so it is slower."
    for side, result in (("A", a), ("B", b)):
        if result.complete is False:
            yield f"{side} is not complete."
    in_a, in_b = set(a.warnings), set(b.warnings)
    for warning in dict.fromkeys([*a.warnings, *b.warnings]):
        side = "B" if warning not in in_a else "A" if warning not in in_b else "Both"
        yield f"{side}: {warning}"


def _key_of(point: PointChange) -> Key:
    return point.context, point.mix, point.batch


def _listed(keys: Sequence[Key], most: int = 4) -> str:
    names = [
        f"batch {batch} at context {f'{mix} (mean {context})' if mix else context}"
        for context, mix, batch in keys[:most]
    ]
    return ", ".join(names) + f" and {len(keys) - most} more" * (len(keys) > most) or "none"
