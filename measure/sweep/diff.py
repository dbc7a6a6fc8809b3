"""What changed from one sweep to another, and whether that fails a limit. It needs no vLLM."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from kvfill.errors import KVFillError
from kvfill.measure.caveats import Caveat
from kvfill.measure.results.caveats import DiffKind
from kvfill.measure.results.intervals import RISK, Sample, unpaired_changes
from kvfill.measure.results.load import load_sweep
from kvfill.measure.results.models import (
    BatchChange,
    BenchResult,
    Change,
    DiffResult,
    MaxBatch,
    Point,
    PointChange,
    Skipped,
)
from kvfill.measure.results.provenance import differing
from kvfill.measure.results.sides import caveats_of_both
from kvfill.measure.sweep.search import FAILED, open_range
from kvfill.measure.sweep.target import Target, mean_ms, trial_of
from kvfill.text import counted

# A point's context as it was asked for, its mix and its batch.
Key: TypeAlias = tuple[int, str | None, int]
SampleOf: TypeAlias = Callable[[Point, BenchResult], Sample | None]


def diff(
    before: str | Path | BenchResult,
    after: str | Path | BenchResult,
    fail_over: float | None = None,
) -> DiffResult:
    """With `fail_over`, it has `failed` if `after` measurably loses by more than that percentage.

    It can lose in a point's TPOT, mean or percentile, in its largest batch, or by a point that it
    can no longer run.
    """
    a, b = load_sweep(before), load_sweep(after)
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
    points, batches = _point_changes(pairs, a, b, limit), list(_batch_changes(a, b, limit))
    is_over = any([*lost, *(p.over_limit for p in points), *(b.over_limit for b in batches)])
    if fail_over is not None and not (is_over or any(point.change for point in points)):
        raise KVFillError(
            "one repeat cannot tell a slowdown from noise: measure both with --repeats 3 or more"
        )
    result = DiffResult(
        points=points,
        max_batch=batches,
        lost=lost,
        provenance=differing([a.provenance, b.provenance]),
        fail_over=fail_over,
        failed=fail_over is not None and is_over,
    )
    unmatched = _unmatched(of_a, of_b, lost)
    return result.with_caveats([*_doubts(result, a, b), *unmatched, *caveats_of_both(a, b)])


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


def _point_changes(
    pairs: Sequence[tuple[Point, Point]], a: BenchResult, b: BenchResult, limit: float
) -> list[PointChange]:
    def changes(sample_of: SampleOf, risk: float) -> list[Change | None]:
        samples = {
            index: (first, second)
            for index, (before, after) in enumerate(pairs)
            if (first := sample_of(before, a)) and (second := sample_of(after, b))
        }
        found = dict(zip(samples, unpaired_changes(list(samples.values()), risk), strict=True))
        return [found.get(index) for index in range(len(pairs))]

    # Only a loss fails, which is half of each risk. So the three together stay within one risk.
    tpots, means = changes(_tpot_sample, RISK), changes(_mean_sample, RISK / 2)
    tails = changes(_percentile_sample, RISK / 2)
    if a.provenance.percentile != b.provenance.percentile:
        tails = [None] * len(pairs)
    return [
        PointChange(
            context=before.context,
            mix=before.mix,
            batch=before.batch,
            before_ms=before.tpot_ms,
            after_ms=after.tpot_ms,
            change=tpot,
            mean_change=mean,
            percentile_change=tail,
            over_limit=any(c and c.measurable and c.estimate > limit for c in (tpot, mean, tail)),
        )
        for (before, after), tpot, mean, tail in zip(pairs, tpots, means, tails, strict=True)
    ]


def _sample(estimate: float, repeats: Sequence[float]) -> Sample | None:
    if len(logs := [math.log(ms) for ms in repeats]) < 2:
        return None
    mean = statistics.fmean(logs)
    return Sample(estimate, mean, sum((x - mean) ** 2 for x in logs) / (len(logs) - 1), len(logs))


def _tpot_sample(point: Point, result: BenchResult) -> Sample | None:
    if point.repeat_tpot_ms or point.spread is None or (size := result.provenance.repeats) < 2:
        return _sample(point.tpot_ms, point.repeat_tpot_ms)
    # Format 1 has only the range of the repeats. This is the most variance that it allows.
    variance = (point.spread / 2) ** 2 * size / (size - 1)
    return Sample(point.tpot_ms, math.log(point.tpot_ms), variance, size)


def _mean_sample(point: Point, result: BenchResult) -> Sample | None:
    """An earlier release's file has only the TPOT of each repeat, whose noise stands in."""
    mean = mean_ms(point)
    noise = _sample(mean, point.repeat_tpot_ms_mean) or _tpot_sample(point, result)
    return noise._replace(estimate=mean, mean=math.log(mean)) if noise else None


def _percentile_sample(point: Point, result: BenchResult) -> Sample | None:
    if not (ms := point.percentile_ms) or not (noise := _tpot_sample(point, result)):
        return None
    if point.repeat_percentile_ms:
        return _sample(ms, point.repeat_percentile_ms)
    # An earlier release's interval covers only the chance within the steps, so the two add up.
    error = math.log((point.percentile_ms_high or ms) / (point.percentile_ms_low or ms)) / 4
    return Sample(ms, math.log(ms), noise.variance + noise.size * error**2, noise.size)


def _batch_changes(a: BenchResult, b: BenchResult, limit: float) -> Iterator[BatchChange]:
    if Target.of(a.provenance) != Target.of(b.provenance):
        return
    of_b = {found.mix or found.context: found for found in b.max_batch}
    for before in a.max_batch:
        if after := of_b.get(before.mix or before.context):
            (a_low, a_high), (b_low, b_high) = _range(before, a), _range(after, b)
            measurable = b_high < a_low or a_high < b_low
            yield BatchChange(
                context=before.context,
                mix=before.mix,
                before=before.batch,
                after=after.batch,
                measurable=measurable,
                over_limit=b_high < a_low and 1 - after.batch / before.batch > limit,
            )


def _range(found: MaxBatch, result: BenchResult) -> tuple[int, int]:
    if found.batch_low is not None and found.batch_high is not None:
        return found.batch_low, found.batch_high
    # An earlier release's file has no range, but it has the points that the search measured.
    target, percentile = result.provenance.max_tpot_ms, result.provenance.percentile
    series = found.context, found.mix
    points = [point for point in result.points if (point.context, point.mix) == series]
    trials = {point.batch: trial_of(point, percentile, percentile) for point in points}
    if not target or trials.get(found.batch, FAILED).ms > target:
        return found.batch, found.batch
    low, high = open_range(trials, target, max(trials))
    return min(low, found.batch), high


def _doubts(result: DiffResult, a: BenchResult, b: BenchResult) -> Iterator[Caveat]:
    def changes(point: PointChange) -> list[Change]:
        return list(filter(None, (point.change, point.mean_change, point.percentile_change)))

    points, limit = result.points, result.fail_over
    if lone := [_key_of(point) for point in points if not point.change]:
        yield DiffKind.NOT_JUDGED(points=_listed(lone))
    has_one_start = min(a.provenance.starts or 1, b.provenance.starts or 1) == 1
    if has_one_start and any(each.measurable for point in points for each in changes(point)):
        yield DiffKind.ONE_START()
    if limit is not None:
        passed = [point for point in points if not point.over_limit]
        if unsure := [_key_of(p) for p in passed if any(c.high > limit / 100 for c in changes(p))]:
            yield DiffKind.HIDDEN_SLOWDOWN(limit=limit, points=_listed(unsure))
    targets = [Target.of(side.provenance) for side in (a, b)]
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
