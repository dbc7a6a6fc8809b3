"""The load that requests put on a decoder over time, and its busiest stretch."""

import math
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kvfill.measure.inputs.trace_table import Floats, Trace

# A step reads each request's context, and computes one token for it. That costs about as much as
# reading so many tokens more.
STEP_TOKENS = 1024
# Windows whose loads are this near are equally busy.
TIE = 1e-3


class Load:
    """The contexts of the requests in flight, which grow, with `STEP_TOKENS` for each."""

    def __init__(self, trace: Trace, ends: Floats) -> None:
        self._arrivals, self._ends = trace.requests["time"], ends
        prompts, outputs = trace.requests["prompt_len"] + STEP_TOKENS, trace.requests["output_len"]
        # An end comes before an arrival at the same time.
        order = np.argsort(np.concatenate([ends, self._arrivals]), kind="stable")
        self._times = np.concatenate([ends, self._arrivals])[order]
        self._requests = np.cumsum(np.where(order < len(ends), -1, 1), dtype=np.int32)
        growth = outputs / np.maximum(ends - self._arrivals, 1e-9)
        self._slopes = np.cumsum(np.concatenate([-growth, growth])[order]) * (self._requests > 0)
        # Each is the load just after an event, and the work is its integral up to there.
        self._levels = np.cumsum(np.concatenate([-prompts - outputs, prompts])[order], dtype=float)
        del order, growth, prompts
        spans = np.diff(self._times)
        self._levels[1:] += np.cumsum(self._slopes[:-1] * spans)
        self._levels *= self._requests > 0
        self._work = np.zeros(len(self._times))
        np.cumsum((self._levels[:-1] + self._slopes[:-1] * spans / 2) * spans, out=self._work[1:])

    @classmethod
    def at_pace(cls, trace: Trace, pace: float) -> Self:
        """Where every token takes `pace` seconds."""
        return cls(trace, trace.requests["time"] + trace.requests["output_len"] * pace)

    @property
    def end(self) -> float:
        return float(self._times[-1])

    def mean(self, starts: ArrayLike, seconds: float) -> Floats:
        return (self._work_until(np.add(starts, seconds)) - self._work_until(starts)) / seconds

    def busiest(self, seconds: float, earliest: float = 0.0, latest: float = math.inf) -> float:
        """When the window with the most load starts: at an arrival, unless another has more."""
        found = []
        for candidates in (self._arrivals, self._ends - seconds):
            starts = candidates.clip(earliest, latest)
            means = self.mean(starts, seconds)
            found.append(
                (float(means.max()), float(starts[means >= means.max() * (1 - TIE)].min()))
            )
        (at_an_arrival, start), (other, other_start) = found
        return other_start if other > at_an_arrival * (1 + TIE) else start

    def peak(self, start: float = 0.0, stop: float = math.inf) -> tuple[float, float]:
        """The most load at any moment of this stretch, and when."""
        events = self._events(start, stop)
        until = np.minimum(np.append(self._times[events][1:], self.end), stop)
        levels = self._levels[events] + self._slopes[events] * (until - self._times[events])
        return float(levels.max()), float(until[levels.argmax()])

    def most_requests(self, start: float, stop: float) -> int:
        return int(self._requests[self._events(start, stop)].max())

    def _events(self, start: float, stop: float) -> slice:
        """Those that set the load at some time of this stretch."""
        first = max(0, int(np.searchsorted(self._times, start, "right")) - 1)
        return slice(first, max(first + 1, int(np.searchsorted(self._times, stop))))

    def _work_until(self, times: ArrayLike) -> Floats:
        event = (np.searchsorted(self._times, times, "right") - 1).clip(0)
        since = np.subtract(times, self._times[event]).clip(0)
        work: Floats = self._work[event]
        work += (self._levels[event] + self._slopes[event] * since / 2) * since
        return work
