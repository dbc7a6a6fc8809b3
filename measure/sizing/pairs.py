"""Compares two runs of one given pool, request by request."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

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


Time: TypeAlias = Literal["tpot", "ttft"]


def timed(*results: SizeResult) -> list[Time]:
    """What all of them have timed for some one request. An output of one token has no TPOT."""
    return [time for time in get_args(Time) if _paired(results, time).size]


def times_of(result: SizeResult, time: Time) -> dict[str, Floats]:
    """Each request's or NaN, by the schedule that it is in."""
    runs: dict[str, list[list[float | None]]] = {}
    for trial in _repeatable(result):
        each = trial.each_tpot_ms if time == "tpot" else trial.each_ttft_ms
        runs.setdefault(trial.schedule or "", []).append(each)
    return {schedule: np.array(each, float).mean(axis=0) for schedule, each in runs.items()}


def have_the_same_requests(one: SizeResult, other: SizeResult) -> bool:
    return bool(times_of(one, "tpot").keys() & times_of(other, "tpot").keys())


def mean_ms(result: SizeResult, time: Time) -> float | None:
    times = np.concatenate([[], *times_of(result, time).values()])
    return float(np.nanmean(times)) if np.isfinite(times).any() else None


def preempted_share(result: SizeResult) -> float | None:
    return max((trial.preempted_share or 0 for trial in _repeatable(result)), default=None)


def reach_of_starts(result: SizeResult, time: Time) -> float:
    """How far another start of its engine could move it, as a logarithm."""
    logs = np.log(_of_starts(result, time))
    if len(logs) < 2:
        return start_reach(result.provenance.starts)
    return students_t(len(logs) - 1) * float(logs.std(ddof=1)) / math.sqrt(len(logs))


def compared(a: SizeResult, b: SizeResult) -> dict[str, Any]:
    """The fields of a `SizeChange`."""
    fields: dict[str, Any] = {"preempted_share": (preempted_share(a), preempted_share(b))}
    times = timed(a, b)
    if not times:
        raise KVFillError("the two results have no timed request in common: give a longer --window")
    for time in reversed(times):
        before, after = _paired([a, b], time)
        fields[f"{time}_ms"] = float(before.mean()), float(after.mean())
        fields |= {f"{time}_change": change_of(a, b, time), "paired_requests": len(before)}
    return fields


def change_of(a: SizeResult, b: SizeResult, time: Time) -> Change:
    before, after = _paired([a, b], time)
    logs = np.log(after / before)
    blocks = [block.mean() for block in np.array_split(logs, min(BLOCKS, len(logs)))]
    reach = MAX_REACH
    if len(blocks) > 1:
        reach = students_t(len(blocks) - 1) * float(np.std(blocks, ddof=1)) / math.sqrt(len(blocks))
    measured = [reach_of_starts(side, time) for side in (a, b) if _of_starts(side, time)]
    reach = min(math.hypot(reach, RUN_NOISE, *measured), MAX_REACH)
    estimate, low, high = (math.expm1(logs.mean() + side * reach) for side in (0, -1, 1))
    return Change(estimate=estimate, low=low, high=high, measurable=not low <= 0 <= high)


def pooled(worst: SizeResult, starts: Sequence[SizeResult]) -> SizeResult:
    """With the trials of every start."""
    means = {
        f"start_{time}_ms": [ms for start in starts if (ms := mean_ms(start, time))]
        for time in timed(worst)
    }
    trials = [trial for start in starts for trial in start.trials]
    return worst.model_copy(update={"trials": trials, **means})


def _of_starts(result: SizeResult, time: Time) -> list[float]:
    return result.start_tpot_ms if time == "tpot" else result.start_ttft_ms


def _repeatable(result: SizeResult) -> list[Trial]:
    return [trial for trial in result.plain_trials if trial.schedule]


def _paired(results: Sequence[SizeResult], time: Time) -> Floats:
    """A row for each result, and a column for each request that all of them timed."""
    sides = [times_of(result, time) for result in results]
    shared = [schedule for schedule in sides[0] if all(schedule in side for side in sides)]
    times = np.array([np.concatenate([[], *(side[key] for key in shared)]) for side in sides])
    return times[:, (times > 0).all(axis=0)]
