"""The one timer: from a timeline of tokens to the steps in which a whole batch was decoding.

Requests need not keep pace with each other, as on several ranks or pipeline stages. So each one
gives the gaps between its own tokens, for as long as every request was decoding.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.backend import Run, Timeline

Floats: TypeAlias = NDArray[np.float64]
WARM_UP_STEPS = 4
# With more of the tokens than this sharing their arrival, the median gap is not the typical step.
BUNCHED = 0.1


class Gaps(NamedTuple):
    """A stretch of time, and an entry for each gap between a request's tokens within it."""

    start: float
    end: float
    request: NDArray[np.int64]
    time: Floats  # at which the gap ended
    ms: Floats
    num_tokens: NDArray[np.int64]
    num_steps: Floats

    def of_each_request(self, values: NDArray[np.int64] | Floats) -> Floats:
        return np.bincount(self.request, values).astype(np.float64)

    @property
    def is_bunched(self) -> bool:
        """Whether many tokens came several steps at a time."""
        bunched = self.num_tokens[self.num_steps > 1 + BUNCHED]
        return bool(bunched.sum() > BUNCHED * self.num_tokens.sum())


@dataclass(frozen=True)
class Timing:
    """The timed steps of one run, or of several. Requests that took a step together share one."""

    batch: int
    durations_ms: Floats
    tokens_per_request: Floats  # in each step; above 1 with speculation
    weights: NDArray[np.int64]  # how many steps of a request each stands for
    seconds: float
    num_tokens: float  # of the whole batch in that time
    acceptance_length: float
    is_bunched: bool
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    device_steps_ms: tuple[float, ...] = ()

    @property
    def num_steps(self) -> int:
        return max(1, round(self.weights.sum() / self.batch))

    @cached_property
    def step_ms(self) -> Floats:
        return self._weighted(self.durations_ms)

    @property
    def step_ms_median(self) -> float:
        return float(np.median(self.step_ms))

    @property
    def tpot_ms_median(self) -> float:
        return float(np.median(self._weighted(self.durations_ms / self.tokens_per_request)))

    @property
    def tpot_ms_mean(self) -> float:
        return 1000 * self.seconds * self.batch / self.num_tokens

    @property
    def device_step_ms(self) -> float | None:
        return statistics.median(self.device_steps_ms) if self.device_steps_ms else None

    def tpot_ms(self, speculative: bool) -> float:
        """The median; with speculation, whose steps differ by design, the mean."""
        return self.tpot_ms_mean if speculative or self.is_bunched else self.tpot_ms_median

    def _weighted(self, values: Floats) -> Floats:
        return np.repeat(values, self.weights // np.gcd.reduce(self.weights))


def steady_window(timeline: Timeline, batch: int) -> Gaps | None:
    """From a few steps after the last request began, until just before the first one ends."""
    counts = np.bincount(timeline.request, minlength=batch)
    if not counts.all():
        return None
    order = np.argsort(timeline.request, kind="stable")
    request, time = timeline.request[order], timeline.time[order]
    firsts = np.cumsum(counts) - counts
    first_ended_at = time[firsts + counts - 1].min()
    usable = (time <= first_ended_at) & (time < timeline.until)
    shared = np.bincount(request[usable & (time >= time[firsts].max())], minlength=batch).min()
    start = max(time[firsts + min(WARM_UP_STEPS, shared // 4)].max(), timeline.not_before)
    is_gap = (request[1:] == request[:-1]) & (time[:-1] >= start) & usable[1:]
    # With async scheduling the last step only drains the queue, so it counts only if it is alone.
    for chosen in (is_gap & (time[1:] < first_ended_at), is_gap):
        ends = np.flatnonzero(chosen) + 1
        if np.bincount(request[ends], minlength=batch).all():
            return _window(timeline, order, ends, float(start), float(time[ends].max()))
    return None


def gaps_between(timeline: Timeline, start: float, end: float) -> Gaps:
    """Every gap that ends in this stretch, whichever requests were decoding."""
    order = np.argsort(timeline.request, kind="stable")
    request, time = timeline.request[order], timeline.time[order]
    is_gap = (request[1:] == request[:-1]) & (time[1:] > start) & (time[1:] <= end)
    return _window(timeline, order, np.flatnonzero(is_gap) + 1, start, end)


def _window(
    timeline: Timeline, order: NDArray[np.intp], ends: NDArray[np.intp], start: float, end: float
) -> Gaps:
    """`order` sorts the timeline by request, and `ends` are the places in it where gaps end."""
    rows = order[ends]
    return Gaps(
        start=start,
        end=end,
        request=timeline.request[rows],
        time=timeline.time[rows],
        ms=(timeline.time[rows] - timeline.time[order[ends - 1]]) * 1000,
        num_tokens=timeline.num_tokens[rows],
        num_steps=timeline.num_steps[rows],
    )


def time_run(run: Run) -> Timing | None:
    """None if the whole batch never decoded together."""
    batch = len(run.token_ids)
    if (window := steady_window(run.timeline, batch)) is None:
        return None
    tokens, steps = window.num_tokens, window.num_steps
    gaps = np.stack([window.time, window.ms / steps], axis=1)
    shared, step_of = np.unique(gaps, axis=0, return_inverse=True)
    step_of = step_of.ravel()
    # Each request's tokens over its own time, so that a slow rank weighs no more than it yields.
    seconds = window.of_each_request(window.ms) / 1000
    tokens_per_s = (window.of_each_request(tokens) / seconds).sum()
    drafts = [event for event in run.drafts if window.start < event.time <= window.end]
    return Timing(
        batch=batch,
        durations_ms=shared[:, 1],
        tokens_per_request=np.bincount(step_of, tokens) / np.bincount(step_of, steps),
        weights=np.bincount(step_of, np.rint(steps)).astype(np.int64),
        seconds=float(seconds.mean()),
        num_tokens=float(tokens_per_s * seconds.mean()),
        acceptance_length=float(tokens.sum() / steps.sum()),
        is_bunched=window.is_bunched,
        drafted_tokens=sum(event.drafted for event in drafts),
        accepted_tokens=sum(event.accepted for event in drafts),
        device_steps_ms=tuple(
            event.step_ms for event in run.device_steps if window.start < event.time <= window.end
        ),
    )


def pooled(timings: Sequence[Timing]) -> Timing:
    lengths = [timing.acceptance_length for timing in timings]
    return Timing(
        batch=timings[0].batch,
        durations_ms=np.concatenate([timing.durations_ms for timing in timings]),
        tokens_per_request=np.concatenate([timing.tokens_per_request for timing in timings]),
        weights=np.concatenate([timing.weights for timing in timings]),
        seconds=sum(timing.seconds for timing in timings),
        num_tokens=sum(timing.num_tokens for timing in timings),
        acceptance_length=statistics.fmean(lengths, [int(each.weights.sum()) for each in timings]),
        is_bunched=any(timing.is_bunched for timing in timings),
        drafted_tokens=sum(timing.drafted_tokens for timing in timings),
        accepted_tokens=sum(timing.accepted_tokens for timing in timings),
        device_steps_ms=tuple(step for timing in timings for step in timing.device_steps_ms),
    )


def first_token_ms(timeline: Timeline) -> Floats:
    _, firsts = np.unique(timeline.request, return_index=True)
    return timeline.time[firsts] * 1000
