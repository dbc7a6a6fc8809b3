"""From token events to the steps in which a whole batch was decoding. Nothing here has a clock."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.backend import Run, TokenEvents

WARM_UP_STEPS = 4


@dataclass(frozen=True)
class Timing:
    """The timed steps of one run, or of several."""

    step_ms: NDArray[np.float64]
    tokens_per_request: NDArray[np.float64]  # in each step; above 1 with speculation
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    device_steps_ms: tuple[float, ...] = ()
    num_streams: int = 1  # From a server, each request's stream gives every step once.
    is_bunched: bool = False  # Many tokens came several at a time, for an unknown cause.

    @property
    def num_steps(self) -> int:
        return max(1, round(len(self.step_ms) / self.num_streams))

    @property
    def step_ms_median(self) -> float:
        return float(np.median(self.step_ms))

    @property
    def tpot_ms_median(self) -> float:
        return float(np.median(self.step_ms / self.tokens_per_request))

    @property
    def tpot_ms_mean(self) -> float:
        return float(self.step_ms.sum() / self.tokens_per_request.sum())

    @property
    def acceptance_length(self) -> float:
        return float(self.tokens_per_request.mean())

    @property
    def device_step_ms(self) -> float | None:
        return statistics.median(self.device_steps_ms) if self.device_steps_ms else None

    def tpot_ms(self, speculative: bool) -> float:
        """The median; with speculation, whose steps differ by design, the mean."""
        return self.tpot_ms_mean if speculative or self.is_bunched else self.tpot_ms_median


@dataclass
class TimedRun(Run):
    """The run of a backend that sees no steps, and so has its own way to time them."""

    timing: Timing | None = None


def time_run(run: Run) -> Timing | None:
    """None if the whole batch never decoded together."""
    if isinstance(run, TimedRun):
        return run.timing
    ends = _steady_step_ends(run.events, len(run.token_ids), run.first_preempted_at)
    ends = ends[min(WARM_UP_STEPS, len(ends) // 4) :]
    if len(ends) > 2:
        ends = ends[:-1]  # With async scheduling the last step only drains the queue.
    if len(ends) < 2:
        return None
    num_events = np.searchsorted(run.events.time, ends, side="right")
    num_tokens = np.cumsum(run.events.num_tokens)[num_events - 1]
    drafts = [event for event in run.drafts if ends[0] < event.time <= ends[-1]]
    return Timing(
        step_ms=np.diff(ends) * 1000,
        tokens_per_request=np.diff(num_tokens) / np.diff(num_events),
        drafted_tokens=sum(event.drafted for event in drafts),
        accepted_tokens=sum(event.accepted for event in drafts),
        device_steps_ms=tuple(
            event.step_ms for event in run.device_steps if ends[0] < event.time <= ends[-1]
        ),
    )


def pooled(timings: Sequence[Timing]) -> Timing:
    return Timing(
        np.concatenate([timing.step_ms for timing in timings]),
        np.concatenate([timing.tokens_per_request for timing in timings]),
        sum(timing.drafted_tokens for timing in timings),
        sum(timing.accepted_tokens for timing in timings),
        tuple(step for timing in timings for step in timing.device_steps_ms),
        timings[0].num_streams,
        any(timing.is_bunched for timing in timings),
    )


def first_token_ms(events: TokenEvents) -> NDArray[np.float64]:
    _, firsts = np.unique(events.request, return_index=True)
    return events.time[firsts] * 1000


def _steady_step_ends(
    events: TokenEvents, batch: int, preempted_at: float | None
) -> NDArray[np.float64]:
    """From the last request's first token until one finishes or is preempted.

    A step ends once every request has advanced, even if a pipeline moved them in turns.
    """
    counts = np.bincount(events.request, minlength=batch)
    if not counts.all():
        return np.empty(0)
    times = events.time[np.argsort(events.request, kind="stable")]
    firsts = np.cumsum(counts) - counts
    ends: NDArray[np.float64] = times[firsts[:, None] + np.arange(counts.min())].max(axis=0)
    first_finished_at = times[firsts + counts - 1].min()
    until = math.inf if preempted_at is None else preempted_at
    return ends[: np.count_nonzero((ends <= first_finished_at) & (ends < until))]
