"""Makes one sweep of those of an engine's several starts.

Each start counts as one repeat. Its own repeats share whatever that start happened to get, such as
its autotuned kernels and its place in memory, so they say nothing about the next start.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from kvfill.measure.caveats import Caveat, of_repeated_runs
from kvfill.measure.results.intervals import relative_margin, students_t
from kvfill.measure.results.models import Skipped
from kvfill.measure.sweep import checks
from kvfill.measure.sweep.caveats import TimingKind
from kvfill.measure.sweep.checks import NOISY_PERCENT
from kvfill.measure.sweep.point import FIGURES
from kvfill.measure.sweep.result import BenchProvenance, BenchResult, MaxBatch, Point
from kvfill.measure.sweep.target import time_of

Item = TypeVar("Item")
# How each field is made of the starts' values. The others are the first start's.
OVER_STARTS: dict[str, Callable[[Sequence[Any]], Any]] = {
    **FIGURES,
    # This mean is the middle of an interval on logarithms, and keeps a rate its time's inverse.
    **dict.fromkeys(
        (
            *("tpot_ms", "tpot_ms_median", "tpot_ms_mean", "percentile_ms", "acceptance_length"),
            *("tokens_per_s", "tokens_per_s_per_user", "tokens_per_s_per_device"),
        ),
        statistics.geometric_mean,
    ),
    **dict.fromkeys(
        ("step_ms_median", "step_ms_p90", "step_ms_p99", "device_step_ms", "admission_ms"),
        statistics.fmean,
    ),
    **dict.fromkeys(("timed_steps", "accepted_tokens", "drafted_tokens"), sum),
}


def over_starts(starts: Sequence[BenchResult]) -> BenchResult:
    provenance = starts[0].provenance.model_copy(update={"starts": len(starts)})
    skipped = {_key(each): each for start in starts for each in start.skipped}
    points = [
        _point(same, provenance)
        for same in _grouped((point for start in starts for point in start.points), _key)
        if _key(same[0]) not in skipped
    ]
    points.sort(key=lambda point: (point.context, point.mix or "", point.batch))
    searches = _grouped((each for start in starts for each in start.max_batch), _series)
    result = BenchResult(
        complete=True,
        points=points,
        skipped=list(skipped.values()),
        max_batch=[_answer(same, points, provenance) for same in searches],
        provenance=provenance,
    )
    judged_afresh = {TimingKind.NOISY.kind, TimingKind.UNCERTAIN_ANSWER.kind}
    kept = of_repeated_runs([start.caveats for start in starts])
    return result.with_caveats(
        [*(c for c in kept if c.kind not in judged_afresh), *_doubts(result)]
    )


def _series(item: Point | Skipped | MaxBatch) -> Hashable:
    return item.context, item.mix


def _key(item: Point | Skipped) -> Hashable:
    return _series(item), item.batch


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _point(same: Sequence[Point], provenance: BenchProvenance) -> Point:
    """A search may have passed through its batch in only one start. It then has no interval."""
    fields = {
        name: combine(known)
        for name, combine in OVER_STARTS.items()
        if (known := [value for point in same if (value := getattr(point, name)) is not None])
    }
    tpots, medians = [p.tpot_ms for p in same], [p.step_ms_median for p in same]
    tails = [point.percentile_ms for point in same if point.percentile_ms]
    for name, values in (("tpot_ms", tpots), ("percentile_ms", tails)):
        factor = 1 + relative_margin(fields[name], values) if len(values) > 1 else None
        fields[f"{name}_low"] = factor and fields[name] / factor
        fields[f"{name}_high"] = factor and fields[name] * factor
    high, most = fields["tpot_ms_high"], 1 + (provenance.precision or NOISY_PERCENT) / 100
    fields |= {
        "noisy": high and high > most * fields["tpot_ms"],
        "spread": high and (max(medians) - min(medians)) / fields["step_ms_median"],
        "repeat_tpot_ms": tpots,
        "repeat_tpot_ms_mean": [point.mean_ms for point in same],
        "repeat_percentile_ms": tails,
    }
    return same[0].model_copy(update=fields)


def _answer(
    same: Sequence[MaxBatch], points: Sequence[Point], provenance: BenchProvenance
) -> MaxBatch:
    """The middle start's, or the largest below it that meets the target over all starts."""
    batches = [found.batch for found in same]
    middle = same[batches.index(statistics.median_low(batches))]
    target, percentile = provenance.max_tpot_ms or math.inf, provenance.percentile
    passing = {
        point.batch: point.tpot_ms
        for point in points
        if _series(point) == _series(middle)
        and point.batch <= middle.batch
        and time_of(point, percentile, percentile).ms <= target
    }
    batch, mean = max(passing, default=0), statistics.fmean(batches)
    reach = students_t(len(same) - 1) * statistics.stdev(batches) / math.sqrt(len(same))
    low = min(batch, math.floor(mean - reach), middle.batch_low or batch)
    high = max(*batches, math.ceil(mean + reach), middle.batch_high or 0)
    return middle.model_copy(
        update={
            "batch": batch,
            "tpot_ms": passing.get(batch),
            "batch_low": max(low, min(batch, 1)),
            "batch_high": None if any(found.batch_high is None for found in same) else high,
        }
    )


def _doubts(result: BenchResult) -> Iterator[Caveat]:
    yield from checks.of_noise(result.points, result.provenance, "more --starts would narrow it")
    for found in result.max_batch:
        if found.batch_high is not None:
            yield from checks.of_open_range(found, "More --starts")
