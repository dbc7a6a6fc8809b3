"""Compares two runs of one given pool, request by request."""

import math
from collections.abc import Sequence

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.results.intervals import MAX_REACH, start_reach, students_t
from kvfill.measure.results.models import Change
from kvfill.measure.sizing.result import SizeResult, Trial

# Requests that decode together share their luck, so the noise is that of so many runs of them.
BLOCKS = 10
# What a whole run has in common with no other, such as the machine's state, shows in no block.
RUN_NOISE = 0.01


def tpots_of(result: SizeResult) -> dict[str, Floats]:
    """Each request's TPOT or NaN, by the schedule that it is in."""
    runs: dict[str, list[list[float | None]]] = {}
    for trial in _repeatable(result):
        runs.setdefault(trial.schedule or "", []).append(trial.each_tpot_ms)
    return {schedule: np.array(each, float).mean(axis=0) for schedule, each in runs.items()}


def have_the_same_requests(one: SizeResult, other: SizeResult) -> bool:
    return bool(tpots_of(one).keys() & tpots_of(other).keys())


def mean_tpot_ms(result: SizeResult) -> float | None:
    tpots = np.concatenate([[], *tpots_of(result).values()])
    return float(np.nanmean(tpots)) if np.isfinite(tpots).any() else None


def preempted_share(result: SizeResult) -> float | None:
    return max((trial.preempted_share or 0 for trial in _repeatable(result)), default=None)


def reach_of_starts(result: SizeResult) -> float:
    """How far another start of its engine could move it, as a logarithm."""
    logs = np.log(result.start_tpot_ms)
    if len(logs) < 2:
        return start_reach(result.provenance.starts)
    return students_t(len(logs) - 1) * float(logs.std(ddof=1)) / math.sqrt(len(logs))


def compared(a: SizeResult, b: SizeResult) -> dict[str, object]:
    """The fields of a `SizeChange`."""
    before, after = _paired(a, b)
    return {
        "paired_requests": len(before),
        "tpot_ms": (float(before.mean()), float(after.mean())),
        "tpot_change": change_of(a, b),
        "preempted_share": (preempted_share(a), preempted_share(b)),
    }


def change_of(a: SizeResult, b: SizeResult) -> Change:
    before, after = _paired(a, b)
    logs = np.log(after / before)
    blocks = [block.mean() for block in np.array_split(logs, min(BLOCKS, len(logs)))]
    reach = MAX_REACH
    if len(blocks) > 1:
        reach = students_t(len(blocks) - 1) * float(np.std(blocks, ddof=1)) / math.sqrt(len(blocks))
    measured = [reach_of_starts(side) for side in (a, b) if side.start_tpot_ms]
    reach = min(math.hypot(reach, RUN_NOISE, *measured), MAX_REACH)
    estimate, low, high = (math.expm1(logs.mean() + side * reach) for side in (0, -1, 1))
    return Change(estimate=estimate, low=low, high=high, measurable=not low <= 0 <= high)


def pooled(worst: SizeResult, starts: Sequence[SizeResult]) -> SizeResult:
    """With the trials of every start."""
    trials = [trial for start in starts for trial in start.trials]
    means = list(filter(None, map(mean_tpot_ms, starts)))
    return worst.model_copy(update={"trials": trials, "start_tpot_ms": means})


def _repeatable(result: SizeResult) -> list[Trial]:
    return [trial for trial in result.plain_trials if trial.schedule]


def _paired(a: SizeResult, b: SizeResult) -> tuple[Floats, Floats]:
    ours, theirs = tpots_of(a), tpots_of(b)
    both = [schedule for schedule in ours if schedule in theirs]
    before, after = (np.concatenate([[], *(side[key] for key in both)]) for side in (ours, theirs))
    is_timed = (before > 0) & (after > 0)
    if not is_timed.any():
        raise KVFillError("the two results have no timed request in common: size them again")
    return before[is_timed], after[is_timed]
