"""What a point's times come to: its rate, and the time that is held to a target."""

from typing import NamedTuple

from kvfill.measure.results.intervals import relative_margin
from kvfill.measure.results.models import BenchProvenance, Point
from kvfill.measure.sweep.search import FAILED, Trial

# A mean that is nearer than this to the TPOT is not worth a word.
MEAN_TOLERANCE = 0.05


class Target(NamedTuple):
    ms: float
    percentile: float | None = None

    @classmethod
    def of(cls, provenance: BenchProvenance) -> "Target | None":
        ms = provenance.max_tpot_ms
        return cls(ms, provenance.percentile) if ms else None

    def __str__(self) -> str:
        at = f" at p{self.percentile:g}" if self.percentile else ""
        return f"{self.ms:g} ms a token{at}"


def mean_ms(point: Point) -> float:
    """Format 1 has no mean."""
    return point.tpot_ms_mean or point.tpot_ms


def tokens_per_s(point: Point) -> float:
    """Tokens over time. The field of that name in an earlier release's file is by the median."""
    return 1000 * point.batch / mean_ms(point)


def mean_margin(point: Point) -> float:
    """How far the mean's interval reaches, or in an earlier release's file, the TPOT's."""
    if len(point.repeat_tpot_ms_mean) > 1:
        return relative_margin(mean_ms(point), point.repeat_tpot_ms_mean)
    return (point.tpot_ms_high or point.tpot_ms) / point.tpot_ms - 1


def mean_differs(point: Point) -> bool:
    """Whether the median is no measure of the rate, as when some steps take far longer."""
    mean, tpot = mean_ms(point), point.tpot_ms
    repeats = list(zip(point.repeat_tpot_ms_mean, point.repeat_tpot_ms, strict=False))
    is_in_each_repeat = repeats and all(_is_far(*repeat) for repeat in repeats)
    is_beyond_noise = not (point.tpot_ms_low or tpot) <= mean <= (point.tpot_ms_high or tpot)
    return _is_far(mean, tpot) and bool(is_beyond_noise or is_in_each_repeat)


def percentile_trial(point: Point, percentile: float, measured: float | None) -> Trial | None:
    """None if the point does not have it. `measured` is the percentile that its sweep was given."""
    if percentile == measured and (ms := point.percentile_ms):
        return Trial(ms, point.percentile_ms_low or ms, point.percentile_ms_high or ms)
    known = {50.0: point.step_ms_median, 90.0: point.step_ms_p90, 99.0: point.step_ms_p99}
    if percentile not in known:
        return None
    ms = known[percentile] / (point.acceptance_length or 1)
    return Trial(ms, ms, ms)


def trial_of(point: Point, percentile: float | None, measured: float | None) -> Trial:
    """The TPOT or its percentile must meet a target, and so must the mean."""
    ms = point.tpot_ms
    held: Trial | None = Trial(ms, point.tpot_ms_low or ms, point.tpot_ms_high or ms)
    if percentile:
        held = percentile_trial(point, percentile, measured)
    if held is None or point.preemptions:
        return FAILED
    mean, factor = mean_ms(point), 1 + mean_margin(point)
    return Trial(*map(max, held, (mean, mean / factor, mean * factor)))


def _is_far(mean: float, tpot: float) -> bool:
    return abs(mean / tpot - 1) > MEAN_TOLERANCE
