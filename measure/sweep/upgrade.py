"""Gives a sweep of an earlier release the figures that this one saves."""

import math

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.results.intervals import MAX_REACH
from kvfill.measure.sweep.result import BenchProvenance, BenchResult, Point

MOST_REPEATS = 10_000  # whatever a file claims


def upgraded(result: BenchResult) -> BenchResult:
    """Its numbers can then also be divided by, and drawn on logarithmic axes."""
    for point in result.points:
        times = [point.tpot_ms_mean, point.percentile_ms, point.percentile_ms_low]
        times += [point.percentile_ms_high, point.tpot_ms_high, *point.repeat_tpot_ms]
        times += [*point.repeat_tpot_ms_mean, *point.repeat_percentile_ms]
        known = (time for time in times if time is not None)
        if min(point.context, point.batch, point.tpot_ms, *known) <= 0:
            raise KVFillError("a point's context, batch and times must be above 0")
    points = [_upgraded(point, result.provenance) for point in result.points]
    return result.model_copy(update={"points": points})


def _upgraded(point: Point, provenance: BenchProvenance) -> Point:
    if point.repeat_tpot_ms_mean:  # Those came with the rest.
        return point
    tpots, size = point.repeat_tpot_ms, provenance.repeats
    if not tpots and point.spread is not None and size > 1:
        # Format 1 has only the range of the repeats. This is the most variance that it allows.
        tpots = _repeats(point.tpot_ms, (point.spread / 2) ** 2 * size / (size - 1), size)
    mean, tail = point.tpot_ms_mean or point.tpot_ms, point.percentile_ms
    means, tails = point.repeat_tpot_ms_mean, point.repeat_percentile_ms
    if len(tpots) > 1:  # Where there are only the TPOTs of the repeats, their noise stands in.
        variance, size = float(np.log(tpots).var(ddof=1)), len(tpots)
        means = means or _repeats(mean, variance, size)
        if tail and not tails:  # Its interval covered only the chance within the steps.
            error = (
                math.log((point.percentile_ms_high or tail) / (point.percentile_ms_low or tail)) / 4
            )
            tails = _repeats(tail, variance + size * error**2, size)
    rate = 1000 * point.batch / mean  # It was once by the median.
    return point.model_copy(
        update={
            "tokens_per_s": rate,
            "tokens_per_s_per_user": 1000 / mean,
            "tokens_per_s_per_device": rate / provenance.devices if provenance.devices else None,
            "repeat_tpot_ms": tpots,
            "repeat_tpot_ms_mean": means,
            "repeat_percentile_ms": tails,
        }
    )


def _repeats(middle: float, variance: float, size: int) -> list[float]:
    """Times whose logarithms have this variance."""
    offsets = np.linspace(-1, 1, min(size, MOST_REPEATS))
    deviation = min(math.sqrt(variance), MAX_REACH)
    return list((middle * np.exp(offsets / offsets.std(ddof=1) * deviation)).tolist())
