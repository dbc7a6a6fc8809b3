"""Finds the largest batch under a target, in few measurements. Nothing here has an engine."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from numpy.polynomial import Polynomial

# The most by which one trial may exceed the largest batch that has passed.
MAX_GROWTH = 32
# Batches this close need not be told apart, for each trial whose interval holds the target.
CLOSE_ENOUGH, MAX_STRIDE = 0.03, 0.12


class Trial(NamedTuple):
    """The time that is held to the target, and its interval. Infinite if the batch cannot run."""

    ms: float
    low_ms: float
    high_ms: float

    def spans(self, ms: float) -> bool:
        return self.low_ms <= ms < self.high_ms

    def is_apart(self, other: "Trial") -> bool:
        return self.high_ms < other.low_ms or other.high_ms < self.low_ms


FAILED = Trial(math.inf, math.inf, math.inf)


def bracket(trials: Mapping[int, Trial], target_ms: float, most: int) -> tuple[int, int]:
    """The largest batch that passed below all that failed, or 0, and the next that is ruled out."""
    bad = min([most + 1, *(batch for batch, trial in trials.items() if trial.ms > target_ms)])
    return max([0, *(batch for batch in trials if batch < bad)]), bad


def next_batch(trials: Mapping[int, Trial], target_ms: float, most: int) -> int | None:
    """What to measure next, or None if the answer is known. `trials` are in the order of time."""
    good, bad = bracket(trials, target_ms, most)
    # Each trial that noise could put on either side is a reason to take longer strides.
    doubts = sum(trial.spans(target_ms) for trial in trials.values())
    stride = max(1, int(good * min(doubts * CLOSE_ENOUGH, MAX_STRIDE)))
    if bad - good <= (stride if bad in trials else 1):
        return None
    if not good:
        return 1
    guess = _crossing(trials, target_ms, good, bad)
    if trials[good].spans(target_ms):
        guess = good + stride
    elif bad in trials and trials[bad].spans(target_ms):
        guess = bad - stride
    if guess is None or _is_creeping(trials, target_ms, most):
        guess = (good + bad) / 2 if bad in trials else 2 * good
    return max(good + 1, math.floor(min(guess + 1e-6, bad - 1, good * MAX_GROWTH)))


def _crossing(trials: Mapping[int, Trial], target_ms: float, good: int, bad: int) -> float | None:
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


def _is_creeping(trials: Mapping[int, Trial], target_ms: float, most: int) -> bool:
    """Whether the last four trials have neither halved the bracket nor doubled its low end."""
    good, bad = bracket(trials, target_ms, most)
    old_good, old_bad = bracket(dict(list(trials.items())[:-4]), target_ms, most)
    return bad - good > (old_bad - old_good) / 2 and good < 2 * old_good


def largest_passing(passes: Callable[[int], bool], most: int) -> int:
    """Doubles and then bisects, so it never tries more than twice the answer. 0 if none passes."""
    good, bad = 0, most + 1
    while bad - good > 1:
        trial = min(max(1, 2 * good), most) if bad > most else (good + bad) // 2
        good, bad = (trial, bad) if passes(trial) else (good, trial)
    return good
