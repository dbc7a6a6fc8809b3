"""What has been seen of a replica's pace and limits, and how a share would go at that pace."""

import heapq
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvfill.measure.inputs.trace_table import Floats, Trace
from kvfill.measure.sizing.load import STEP_TOKENS

# Each trial counts so many times as much as all that was seen before it.
RECENCY = 3.0
# Contexts grow, so the pace is worked out anew after at most so many tokens.
TOKENS_AT_ONE_PACE = 64


class PaceSample(NamedTuple):
    requests: float
    tokens: float  # of their contexts
    pace: float  # seconds for a token


@dataclass
class Replica:
    """A token takes a fixed time, and some for each request, and some for each context token."""

    most_requests: float = math.inf
    most_tokens: float = math.inf
    admission: float = 0.0  # seconds to take in a request, for each token of its load
    costs: tuple[float, ...] = (0.0, 0.0, 0.0)
    _samples: list[PaceSample] = field(default_factory=list)
    _weights: list[float] = field(default_factory=list)

    def pace(self, requests: Floats, tokens: Floats) -> Floats:
        return self.costs[0] + self.costs[1] * requests + self.costs[2] * tokens

    def seconds_to_admit(self, contexts: Floats) -> Floats:
        return (contexts + STEP_TOKENS) * self.admission

    def learn(self, samples: list[PaceSample]) -> None:
        """Least squares on the relative error, with no cost below zero."""
        if not samples:
            return
        self._weights += [RECENCY * (sum(self._weights) or 1) / len(samples)] * len(samples)
        self._samples += samples
        requests, tokens, paces = np.array(self._samples).T
        weights = np.sqrt(self._weights)
        terms = np.stack([np.ones_like(paces), requests, tokens], 1) * (weights / paces)[:, None]
        fits = []
        for used in map(np.array, itertools.product((True, False), repeat=3)):
            costs = np.zeros(3)
            costs[used] = np.linalg.lstsq(terms[:, used], weights, rcond=None)[0]
            if costs.min() >= 0 and costs.any():
                fits.append((float(np.square(terms @ costs - weights).sum()), costs.tolist()))
        self.costs = tuple(min(fits)[1])


class Simulation:
    """A share's requests, which all decode together and never wait, no slower than `slowest`."""

    def __init__(self, share: Trace, replica: Replica, slowest: float) -> None:
        fixed, each_request, each_token = replica.costs
        coming = share.requests[["time", "prompt_len", "output_len"]].tolist()[::-1]
        # The clock that counts tokens: each request in flight gets one at each of its ticks.
        now, ticks, tokens = coming[-1][0], 0.0, 0.0
        in_flight: list[tuple[float, int]] = []  # each one's last tick, and its context then
        rows, begun = [], []
        while coming or in_flight:
            while coming and coming[-1][0] <= now:
                _, prompt_len, output_len = coming.pop()
                heapq.heappush(in_flight, (ticks + output_len, prompt_len + output_len))
                begun.append(ticks)
                tokens += prompt_len
            rows.append((now, ticks, len(in_flight), tokens))
            if not in_flight:
                now, ticks = coming[-1][0], ticks + 1
                continue
            pace = min(slowest, fixed + each_request * len(in_flight) + each_token * tokens)
            until = min(in_flight[0][0], ticks + TOKENS_AT_ONE_PACE)
            if coming and coming[-1][0] < now + (until - ticks) * pace:
                until, now = ticks + (coming[-1][0] - now) / pace, coming[-1][0]
            else:
                now += (until - ticks) * pace
            tokens, ticks = tokens + (until - ticks) * len(in_flight), until
            while in_flight and in_flight[0][0] <= ticks:
                tokens -= heapq.heappop(in_flight)[1]
        # Each holds from its time until the next.
        self.times, self._ticks, self.requests, self.tokens = np.array(
            [*rows, (now, ticks, 0, 0)]
        ).T
        self._begun = np.array(begun)
        self.ends: Floats = np.interp(
            self._begun + share.requests["output_len"], self._ticks, self.times
        )

    def generated_by(self, time: float) -> Floats:
        """For each request in flight then."""
        generated: Floats = np.interp(time, self.times, self._ticks) - self._begun
        return generated

    def tokens_at(self, time: float) -> float:
        row = int(np.searchsorted(self.times, time))
        return float(self.tokens[row - 1]) if row else 0.0

    def within(self, start: float, stop: float) -> tuple[Floats, Floats, Floats]:
        """The requests and their contexts' tokens over this stretch, and for how long each."""
        seconds = np.diff(self.times.clip(start, stop))
        used = (seconds > 0) & (self.requests[:-1] > 0)
        return self.requests[:-1][used], self.tokens[:-1][used], seconds[used]
