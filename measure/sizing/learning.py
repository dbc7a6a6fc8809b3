"""What the trials that count add to the calibration."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.sizing.calibration import Calibration
from kvfill.measure.sizing.latency import Steps
from kvfill.measure.sizing.observation import Load, Observation
from kvfill.measure.sizing.plan import Plan
from kvfill.measure.sizing.replica import FULL, CacheUse, Limits, ReplicaModel
from kvfill.measure.sizing.slo import SLO

JUST_UNDER = 0.99
FITTING_ROUNDS, HALVINGS, NUDGE, SETTLED = 10, 6, 0.03, 0.99


class Lesson(NamedTuple):
    """All that is kept of a trial's tokens."""

    steps: Steps
    cache_uses: list[CacheUse]
    peak_requests: int
    fullest: Load
    preempted: bool
    denied: Load | None
    most_open: int | None
    peak_open: int
    plan: Plan
    ttfts: Floats

    @classmethod
    def of(cls, seen: Observation) -> Self:
        has_a_queue = "queue" in seen.slo.failures(seen.tally())
        return cls(
            seen.steps(),
            seen.cache_uses(),
            seen.peak_requests,
            seen.fullest(),
            seen.replay.preemptions > 0,
            seen.denied() if has_a_queue else None,
            seen.most_open(),
            seen.peak_open,
            seen.plan,
            seen.ttfts,
        )


def learned(calibration: Calibration, lessons: Sequence[Lesson], slo: SLO) -> ReplicaModel:
    model = calibration.model
    latency = model.latency.corrected([lesson.steps for lesson in lessons])
    model = model._replace(latency=latency, limits=limits_after(calibration, lessons))
    return _with_prefill_fitted(model, lessons, slo) if model.prefill and lessons else model


def _with_prefill_fitted(model: ReplicaModel, lessons: Sequence[Lesson], slo: SLO) -> ReplicaModel:
    """Fits a factor on the cost of chunks, and a delay, to the first tokens that were measured."""
    prefill, measured = model.prefill, np.concatenate([lesson.ttfts for lesson in lessons])
    assert prefill
    step = model.latency.alone(0) * model.latency.tokens_per_step

    def corrected(change: Floats) -> ReplicaModel:
        return model._replace(prefill=prefill.corrected(math.exp(change[0]), change[1]))

    def forecast(change: Floats) -> Floats:
        each = [lesson.plan.first_token_s(corrected(change), slo) for lesson in lessons]
        return np.concatenate(each).clip(step)

    # By Gauss and Newton, on logarithms. Two more rows hold both near to the calibration.
    change, pull = np.zeros(2), np.diag([1 / 3, 0.03 / step])

    def errors_at(change: Floats) -> Floats:
        return np.append(np.nan_to_num(np.log(measured / forecast(change))), -pull @ change)

    errors, nudges = errors_at(change), np.diag([NUDGE, NUDGE * step])
    for _ in range(FITTING_ROUNDS):
        slopes = [(errors - errors_at(change + nudge)) / nudge.sum() for nudge in nudges]
        move = np.linalg.lstsq(np.stack(slopes, axis=1), errors, rcond=None)[0]
        # Once a queue forms, times grow far quicker than these slopes say.
        tried = [change + move / 2**halvings for halvings in range(HALVINGS)]
        better = ((each, errors_at(each)) for each in tried)
        found = next((x for x in better if x[1] @ x[1] < SETTLED * (errors @ errors)), None)
        if found is None:
            break
        change, errors = found
    return corrected(change)


def limits_after(calibration: Calibration, lessons: Sequence[Lesson]) -> Limits:
    """A limit lies above all that was seen to fit, and below all that did not."""
    uses = [*calibration.cache_uses, *(use for lesson in lessons for use in lesson.cache_uses)]
    limits = calibration.model.limits.fitted(uses)
    peaks = [lesson.peak_requests for lesson in lessons if not lesson.preempted]
    largest = max([calibration.largest_batch, *peaks])
    limits = limits._replace(slots=max(limits.slots, largest))
    for lesson in lessons:
        if not lesson.preempted:
            limits = _resized(limits, max(1, limits.cache_share(*lesson.fullest)))
    for lesson in lessons:
        if lesson.most_open:
            limits = limits._replace(most_open=min(limits.most_open, lesson.most_open))
        if lesson.preempted and lesson.fullest.requests:
            limits = _resized(limits, min(1, JUST_UNDER * limits.cache_share(*lesson.fullest)))
        elif lesson.denied:
            share = limits.cache_share(*lesson.denied)
            if share < FULL and lesson.peak_requests >= largest:
                limits = limits._replace(slots=largest)
            elif share >= FULL or not uses:
                limits = _resized(limits, min(1, JUST_UNDER * share))
    return limits


def _resized(limits: Limits, factor: float) -> Limits:
    return limits._replace(cache_tokens=limits.cache_tokens * factor)
