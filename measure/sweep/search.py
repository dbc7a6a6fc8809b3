"""Finds the largest batch under a target, in few measurements. Nothing here has an engine.

A step's time is a staircase over the batch, and not all of its steps go up: a round size can be
quicker than a smaller one, and another kernel can take over. So round sizes are tried first, and a
miss does not end the search.
"""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from numpy.polynomial import Polynomial

# Kernels and CUDA graphs are made for multiples of this.
ROUND_SIZE = 8
# The most by which one trial may exceed the largest batch that has passed.
MAX_GROWTH = 32
# However noisy the trials are, batches this far apart are still told apart.
MAX_STRIDE = 0.04
# Past a miss, it looks at these multiples of the answer, each give or take `NEARBY`.
LOOKS, NEARBY = (1.26, 1.59, 2.0), 1.12
# Beyond a batch that takes this many times the target, no kernel would make up for it.
HOPELESS = 2.0


class BatchTime(NamedTuple):
    """The time that is held to the target, and its interval. Infinite if the batch cannot run."""

    ms: float
    low_ms: float
    high_ms: float

    def is_apart(self, other: "BatchTime") -> bool:
        return self.high_ms < other.low_ms or other.high_ms < self.low_ms


FAILED = BatchTime(math.inf, math.inf, math.inf)
BatchTimes: TypeAlias = Mapping[int, BatchTime]  # by their batch, in the order of time


def bracket(trials: BatchTimes, target_ms: float, most: int) -> tuple[int, int]:
    """The largest batch that passed, or 0, and the next that is ruled out."""
    good = max((batch for batch, trial in trials.items() if trial.ms <= target_ms), default=0)
    return good, min([most + 1, *(batch for batch in trials if batch > good)])


def next_batch(trials: BatchTimes, target_ms: float, most: int) -> int | None:
    """What to measure next, or None if the answer is known."""
    good, bad = bracket(trials, target_ms, most)
    if not good and bad > 1:
        return 1
    stride = _stride(trials, good, bad)
    least, highest = good + stride, bad - stride if bad in trials else most
    if least > highest and (bad in trials or good == most):
        return _past_the_miss(trials, target_ms, most, stride)
    guess = _crossing(trials, target_ms, good, bad)
    if guess is None or _is_creeping(trials, target_ms, most):
        guess = (good + bad) / 2 if bad in trials else 2 * good
    batch = min(max(least, math.floor(min(guess + 1e-6, good * MAX_GROWTH))), highest)
    rounded = max(batch // ROUND_SIZE * ROUND_SIZE, _round_up(least))
    return rounded if rounded <= highest and batch < most else batch


def open_range(trials: BatchTimes, target_ms: float, most: int) -> tuple[int, int]:
    """The least and the most that the answer can be: where the ends of the intervals cross."""

    def crossing(ends: Mapping[int, float]) -> float:
        below = max((batch for batch, ms in ends.items() if ms <= target_ms), default=0)
        above = min((batch for batch in ends if batch > below), default=most + 1)
        if not below or above not in ends:
            return above - 1 if below else 0
        rise = ends[above] - ends[below]
        return below + (above - below) * (target_ms - ends[below]) / rise

    good, _ = bracket(trials, target_ms, most)
    low = crossing({batch: trial.high_ms for batch, trial in trials.items()})
    high = crossing({batch: trial.low_ms for batch, trial in trials.items()})
    return min(good, math.floor(low)), math.floor(high)


def _round_up(batch: float) -> int:
    return math.ceil(batch / ROUND_SIZE) * ROUND_SIZE


def _stride(trials: BatchTimes, good: int, bad: int) -> int:
    """How many requests more it takes for a step to rise by about the width of an interval."""
    if not good or bad not in trials or trials[bad] == FAILED:
        return 1
    # One interval of a few repeats can be narrow by luck, so all the trials have a say.
    widths = [(each.high_ms - each.low_ms) / each.ms for each in trials.values() if each != FAILED]
    width = statistics.median(widths) * trials[good].ms
    smallest = min(trials)
    slope = (trials[bad].ms - trials[smallest].ms) / (bad - smallest)
    return max(1, min(math.ceil(width / slope) if slope > 0 else good, int(good * MAX_STRIDE)))


def _past_the_miss(trials: BatchTimes, target_ms: float, most: int, stride: int) -> int | None:
    good, _ = bracket(trials, target_ms, most)
    misses = {batch: trial.ms for batch, trial in trials.items() if batch > good}
    most = min([most, *(batch - 1 for batch, ms in misses.items() if ms > HOPELESS * target_ms)])
    looks = [(good + 1, _round_up(good + 2 * stride - 1))]
    looks += [(math.ceil(good * look / NEARBY), _round_up(good * look * NEARBY)) for look in LOOKS]
    for first, last in looks:
        sizes = range(_round_up(max(first, good + 1)), last + 1, ROUND_SIZE)
        if (reachable := [size for size in sizes if size <= most]) and misses.keys().isdisjoint(
            sizes
        ):
            return reachable[len(reachable) // 2]
    return None


def _crossing(trials: BatchTimes, target_ms: float, good: int, bad: int) -> float | None:
    """Where a line or a parabola through the trials nearest to the target meets it."""
    known: list[int] = []
    for batch in sorted(trials, key=lambda batch: abs(trials[batch].ms - target_ms)):
        # Between trials that noise could swap, a slope means nothing.
        if trials[batch] != FAILED and all(trials[batch].is_apart(trials[k]) for k in known):
            known.append(batch)
    if len(known) == 1 and bad not in trials:
        # With no fixed cost the answer would be a sixteenth of this. Steps are mostly fixed cost.
        return good * 16 * target_ms / trials[good].ms
    for batches in (known[:3], known[:2]):
        overshoots = [trials[batch].ms - target_ms for batch in batches]
        curve = Polynomial.fit(batches, overshoots, len(batches) - 1)
        roots = [r.real for r in map(complex, curve.roots()) if not r.imag and r.real > good - 0.5]
        if roots and (min(roots) < bad + 0.5 or bad not in trials):
            return min(roots)
    return None


def _is_creeping(trials: BatchTimes, target_ms: float, most: int) -> bool:
    """Whether the last four trials have neither halved the bracket nor doubled its low end."""
    good, bad = bracket(trials, target_ms, most)
    old_good, old_bad = bracket(dict(list(trials.items())[:-4]), target_ms, most)
    return bad - good > (old_bad - old_good) / 2 and good < 2 * old_good
