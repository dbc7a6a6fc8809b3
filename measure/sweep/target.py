"""The time of a point that is held to a target, and what noise leaves open of it."""

import math

from kvfill.measure.results.intervals import relative_margin, start_reach
from kvfill.measure.sweep.result import BenchResult, MaxBatch, Point
from kvfill.measure.sweep.search import FAILED, BatchTime, open_range

# A mean that is nearer than this to the TPOT is not worth a word.
MEAN_TOLERANCE = 0.05


def mean_margin(point: Point) -> float:
    """How far the mean's interval reaches."""
    repeats = point.repeat_tpot_ms_mean
    return relative_margin(point.mean_ms, repeats) if len(repeats) > 1 else 0.0


def mean_differs(point: Point) -> bool:
    """Whether the median is no measure of the rate, as when some steps take far longer."""
    mean, tpot = point.mean_ms, point.tpot_ms
    repeats = list(zip(point.repeat_tpot_ms_mean, point.repeat_tpot_ms, strict=False))
    is_in_each_repeat = repeats and all(_is_far(*repeat) for repeat in repeats)
    is_beyond_noise = not (point.tpot_ms_low or tpot) <= mean <= (point.tpot_ms_high or tpot)
    return _is_far(mean, tpot) and bool(is_beyond_noise or is_in_each_repeat)


def percentile_time(point: Point, percentile: float, measured: float | None) -> BatchTime | None:
    """None if the point does not have it. `measured` is the percentile that its sweep was given."""
    if percentile == measured and (ms := point.percentile_ms):
        return BatchTime(ms, point.percentile_ms_low or ms, point.percentile_ms_high or ms)
    known = {50.0: point.step_ms_median, 90.0: point.step_ms_p90, 99.0: point.step_ms_p99}
    if percentile not in known:
        return None
    ms = known[percentile] / (point.acceptance_length or 1)
    return BatchTime(ms, ms, ms)


def time_of(point: Point, percentile: float | None, measured: float | None) -> BatchTime:
    """The TPOT or its percentile must meet a target, and so must the mean."""
    ms = point.tpot_ms
    held: BatchTime | None = BatchTime(ms, point.tpot_ms_low or ms, point.tpot_ms_high or ms)
    if percentile:
        held = percentile_time(point, percentile, measured)
    if held is None or point.preemptions:
        return FAILED
    mean, factor = point.mean_ms, 1 + mean_margin(point)
    return BatchTime(*map(max, held, (mean, mean / factor, mean * factor)))


def batch_range(found: MaxBatch, result: BenchResult) -> tuple[int, int]:
    """The largest batches that noise leaves open, that of the engine's next start included."""
    provenance = result.provenance
    percentile, target = provenance.percentile, provenance.max_tpot_ms
    # Two such ranges part where the difference of two starts would.
    factor = math.exp(start_reach(provenance.starts) / math.sqrt(2))
    times = {}
    for point in result.points:
        if (point.context, point.mix) == (found.context, found.mix):
            ms, low_ms, high_ms = time_of(point, percentile, percentile)
            times[point.batch] = BatchTime(ms, low_ms / factor, high_ms * factor)
    ends = [found.batch, found.batch_low, found.batch_high]
    if target and times.get(found.batch, FAILED).ms <= target:
        ends += open_range(times, target, max(times))
    known = [end for end in ends if end is not None]
    return min(known), max(known)


def _is_far(mean: float, tpot: float) -> bool:
    return abs(mean / tpot - 1) > MEAN_TOLERANCE
