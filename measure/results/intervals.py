"""95% intervals over repeats. They are taken on logarithms, since timing noise is relative."""

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.results.models import Change

RISK = 0.05
# A loss that lies just at a gate's limit passes with this chance, and a larger one with less.
PASSING_RISK = 0.1
# How much one start of an engine is taken to differ from the usual, unless several were measured:
# in the kernels that it tunes, and in where its memory lies.
START_NOISE = 0.03
# A percentile needs this many steps on its far side.
STEPS_BEYOND = 2
MAX_REACH = math.log(1e6)  # A wider interval says no more, and could overflow.


class LogTimes(NamedTuple):
    """An estimate, and the mean and variance of the logarithms of its repeats."""

    estimate: float
    mean: float
    variance: float
    size: int
    start_noise: float = 0.0  # which its repeats share, and so cannot show


@lru_cache(maxsize=8192)
def students_t(degrees: float, risk: float = RISK) -> float:
    """The value that |t| exceeds with this chance.

    With t = sqrt(degrees) / tan(angle), the angle's density goes as sin(angle) ** (degrees - 1).
    """
    edges = np.geomspace(1e-9, math.pi / 2, 20_000)
    tails = np.cumsum(np.sin((edges[1:] + edges[:-1]) / 2) ** (degrees - 1) * np.diff(edges))
    return math.sqrt(degrees) / math.tan(np.interp(risk * tails[-1], tails, edges[1:]))


def relative_margin(estimate: float, values: Sequence[float]) -> float:
    """The interval runs from the estimate over 1 + this, to the estimate times 1 + this.

    Student's interval is about the mean of the values. An estimate such as a median lies a little
    off that, and its interval is wider by as much.
    """
    t = students_t(len(values) - 1)
    deviation = float(np.log(values).std(ddof=1))
    offset = abs(math.log(estimate / statistics.geometric_mean(values)))
    return math.expm1(offset + t * deviation / math.sqrt(len(values)))


def percentile_interval(
    repeats: Sequence[NDArray[np.float64]], percentile: float, num_steps: int
) -> tuple[float, float]:
    """Of the percentile over all the repeats' times, which are of `num_steps` steps together.

    Two things could have made it another: which steps happened to be slow, and which repeats.
    """
    share, logs = percentile / 100, [np.log(times) for times in repeats]
    every = np.concatenate(logs)
    chance = _normal(RISK) * math.sqrt(share * (1 - share) / num_steps)
    low, estimate, high = np.quantile(every, np.clip([share - chance, share, share + chance], 0, 1))
    down, up = estimate - low, high - estimate
    if share + chance >= 1:  # It could lie beyond the slowest step that was seen.
        up += down
    if len(logs) > 1:
        t = students_t(len(logs) - 1) / math.sqrt(len(logs))
        between = t * np.std([np.quantile(each, share) for each in logs], ddof=1)
        # A far percentile of all steps comes from unusually slow repeats, and few were seen.
        level = np.std([np.median(each) for each in logs], ddof=1)
        unseen = abs(statistics.NormalDist().inv_cdf(share)) * level * t
        down, up = math.hypot(down, between, unseen), math.hypot(up, between) + unseen
    return math.exp(estimate - min(down, MAX_REACH)), math.exp(estimate + min(up, MAX_REACH))


def paired_change(real: Sequence[float], filled: Sequence[float]) -> Change:
    """Each repeat is paired with the real prefill beside it, which cancels slow drift."""
    ratios = [after / before for before, after in zip(real, filled, strict=True)]
    ratio = statistics.geometric_mean(ratios)
    return _change(ratio, 1 + relative_margin(ratio, ratios))


def start_reach(starts: int | None) -> float:
    """How far a 95% interval must reach for the starts that were not measured, as a logarithm."""
    return _normal(RISK) * START_NOISE if (starts or 1) == 1 else 0.0


def unpaired_change(
    before: LogTimes, after: LogTimes, risk: float, noise: Sequence[float] | None = None
) -> Change:
    """Welch's interval, widened as in `relative_margin` and by what the repeats cannot show.

    With few repeats and a small risk, Welch's is too narrow where one side is much the noisier and
    by chance does not look it. So the `noise` of each side over all its points also bounds the
    degrees of freedom, and sides of unequal size get Banerjee's wider interval.
    """
    ratio = after.estimate / before.estimate
    variances = [before.variance, after.variance]
    reaches = [_normal(risk) * side.start_noise for side in (before, after)]
    if before.size != after.size:
        reaches += [
            students_t(side.size - 1, risk) * math.sqrt(side.variance / side.size)
            for side in (before, after)
            if side.variance
        ]
    elif any(variances):
        evenness = min((sum(x) / math.hypot(*x)) ** 2 for x in (variances, noise or variances))
        t = students_t(float(f"{(before.size - 1) * evenness:.2g}"), risk)
        reaches.append(t * math.sqrt(sum(variances) / before.size))
    reach = abs(math.log(ratio) - (after.mean - before.mean)) + math.hypot(*reaches)
    return _change(ratio, math.exp(min(reach, MAX_REACH)))


def _normal(risk: float) -> float:
    return statistics.NormalDist().inv_cdf(1 - risk / 2)


def _change(ratio: float, factor: float) -> Change:
    low, high = ratio / factor - 1, ratio * factor - 1
    return Change(estimate=ratio - 1, low=low, high=high, measurable=not low <= 0 <= high)


def steps_for(percentile: float) -> int:
    return math.ceil(round(STEPS_BEYOND * 100 / min(percentile, 100 - percentile), 6))
