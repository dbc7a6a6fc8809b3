"""What the trials that count add to the calibration."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from kvfill.measure.sizing.calibration import Calibration
from kvfill.measure.sizing.latency import Steps
from kvfill.measure.sizing.observation import Load, Observation
from kvfill.measure.sizing.replica import FULL, CacheUse, Limits, ReplicaModel

JUST_UNDER = 0.99


class Lesson(NamedTuple):
    """All that is kept of a trial's tokens."""

    steps: Steps
    cache_uses: list[CacheUse]
    peak_requests: int
    fullest: Load
    preempted: bool
    denied: Load | None
    most_open: int | None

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
        )


def learned(calibration: Calibration, lessons: Sequence[Lesson]) -> ReplicaModel:
    model = calibration.model
    latency = model.latency.corrected([lesson.steps for lesson in lessons])
    return model._replace(latency=latency, limits=limits_after(calibration, lessons))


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
