"""The traffic that a pool is sized for: a log's requests, at their times, with a warm-up."""

import bisect
import math
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.caveats import Caveat
from kvfill.measure.inputs import arrivals as timing
from kvfill.measure.inputs.arrivals import Arrivals
from kvfill.measure.inputs.prefixes import Prefixes
from kvfill.measure.inputs.sessions import NO_TURN, previous_turns
from kvfill.measure.inputs.sharing import with_turns
from kvfill.measure.inputs.trace_table import Floats, Trace
from kvfill.measure.sizing.caveats import SizeKind
from kvfill.measure.sizing.config import SizeConfig
from kvfill.measure.sizing.result import TrafficSummary
from kvfill.measure.sizing.simulation import Stretch
from kvfill.measure.sizing.slo import TICKS
from kvfill.measure.sizing.summary import summary_of, with_window
from kvfill.text import counted

# Made-up arrivals go on for so many windows.
POISSON_WINDOWS = 5
# A log is short if a pool would be so much fuller had it gone on. A shorter one yet is one burst.
SHORTFALL, BURST_SECONDS = 0.05, 10.0
LONGEST_WARM_UP_OF_SESSIONS = 3600.0
# A stretch of a trace begins with what so many seconds before it leave in the prefix caches.
CACHE_WARM_UP = 1800.0
# A long trace is simulated in parts of about so many requests.
PART_REQUESTS = 200_000
MANY_TICKS, COARSE_SECONDS = 10, 0.5


class Log(NamedTuple):
    """What is kept of a trace: the requests that decode, in the order of their arrival."""

    name: str
    arrivals: Arrivals
    prefixes: Prefixes
    began_at: datetime | None


def log_of(trace: Trace, config: SizeConfig) -> Log:
    """As the pool of the config's role gets it."""
    arrivals, prefixes = timing.arrivals_of(trace)
    if config.role == "prefill":
        _leave_out_decoding(arrivals, config.max_tpot_ms)
    arrivals = _decoding(timing.in_order(arrivals, config.pace))
    if config.chosen_role != "decode":  # Only then does it matter what an ended turn leaves.
        prefixes = with_turns(arrivals, prefixes)
    return Log(trace.name, arrivals, prefixes, None if config.rate else trace.began_at)


def _leave_out_decoding(arrivals: Arrivals, max_tpot_ms: float | None) -> None:
    """A turn that follows another still waits for that to be decoded, in another pool."""
    awaited = timing.awaited_turns(arrivals)
    waits = awaited != NO_TURN
    if waits.any() and not max_tpot_ms:
        raise KVFillError(
            "this trace's turns come when the one before has ended, so a prefill pool needs "
            "--max-tpot-ms to know when that is"
        )
    decoded = (arrivals["output_len"][awaited[waits]] - 1).clip(0)
    arrivals["delay"][waits] += decoded * (max_tpot_ms or 0) / 1000
    arrivals["output_len"] = arrivals["output_len"].clip(max=1)


class Traffic:
    """Where it matters how long a request lasts, a token is taken to need the target's time."""

    def __init__(self, log: Log, config: SizeConfig, max_model_len: int | None = None) -> None:
        self.name, self.prefixes = log.name, log.prefixes
        self.pace, self.window = config.pace, config.window
        is_decode = config.chosen_role == "decode"
        self.first_token = None if is_decode else (config.max_ttft_ms or 0) / 1000
        self.caveats: list[Caveat] = []
        self._repeats = False
        # The requests from before the period warm the pool up, unless earlier laps do.
        first = bisect.bisect_left(log.arrivals["time"], 0)
        self._earlier, arrivals = log.arrivals[:first], log.arrivals[first:]
        if max_model_len:
            arrivals = self._fitted(arrivals, max_model_len, config.role == "prefill")
            lengths = self._earlier["prompt_len"] + self._earlier["output_len"]
            self._earlier = self._earlier[lengths <= max_model_len]
        self._longest_life = float(arrivals["output_len"].max()) * self.pace
        # The first window begins at `start`, and its rates are those of `seconds` from there.
        self.start = 0.0 if config.rate else float(arrivals["time"][0])
        arrivals, self.seconds = (
            self._at_rate(arrivals, config.rate) if config.rate else self._as_logged(arrivals)
        )
        self.has_a_past = len(self._earlier) > 0
        self.arrivals = np.concatenate([self._earlier, arrivals]) if self.has_a_past else arrivals
        summary = summary_of(self.arrivals, self.pace, self.window, self.start, self.seconds)
        self.summary = summary.model_copy(
            update={"began_at": log.began_at, "repeats": self._repeats}
        )

    def summary_at(self, start: float) -> TrafficSummary:
        """With the window that begins then."""
        near = self.stretch(start, start + self.window).arrivals
        return with_window(self.summary, near, self.pace, start)

    @property
    def counted(self) -> Arrivals:
        """Without the warm-up."""
        return self.arrivals[self._first_at(self.start) :]

    @cached_property
    def most_in_flight(self) -> int:
        """If each request took the targets' times."""
        if not self.first_token:
            return self.summary.peak_requests
        times = np.ascontiguousarray(self.arrivals["time"])
        waiting = np.searchsorted(times, times + self.first_token, "right") - np.arange(len(times))
        return self.summary.peak_requests + int(waiting.max())

    @cached_property
    def parts(self) -> list[Stretch]:
        """Together they have every window."""
        last = float(self.arrivals["time"][-1])
        seconds = (last - self.start) * PART_REQUESTS / len(self.arrivals)
        seconds = math.ceil(max(seconds, 8 * self._warm_up) / self.window) * self.window
        # A turn with a delay has no place in time until all before it have been simulated.
        if last - self.start < 2 * seconds or not np.isnan(self.arrivals["delay"]).all():
            return [Stretch(self.arrivals, self.start, self._end)]
        starts = np.arange(self.start, last - seconds / 2, seconds).tolist()
        parts = map(self.stretch, starts, [*starts[1:], math.inf])
        return [part for part in parts if len(part.arrivals)]

    def stretch(self, start: float, stop: float) -> Stretch:
        """With the windows that begin between these times."""
        stop = min(stop + self.window * (1 - 1 / TICKS), self._end)
        rows = slice(self._first_at(start - self._warm_up), self._first_at(stop))
        return Stretch(self.arrivals[rows], start, stop)

    @property
    def _end(self) -> float:
        """A pool that has not finished by then has long since missed its target."""
        ends = 2 * (float(self.arrivals["time"][-1]) - self.start + self._longest_life)
        ends += 2 * (self.first_token or 0)
        return self.start + (math.ceil(ends / self.window) + 1) * self.window

    @cached_property
    def _warm_up(self) -> float:
        some = self.arrivals["output_len"][:: 1 + len(self.arrivals) // PART_REQUESTS]
        life = float(np.quantile(some, 0.999, method="higher")) * self.pace
        has_a_cache = self.first_token and len(self.prefixes)
        return 2 * (life + (self.first_token or 0)) + (CACHE_WARM_UP if has_a_cache else 0)

    def _first_at(self, time: float) -> int:
        return bisect.bisect_left(self.arrivals["time"], time)  # numpy would copy the column.

    def _fitted(self, arrivals: Arrivals, max_model_len: int, only_prefills: bool) -> Arrivals:
        outputs = arrivals["output_len"]
        fitted = np.minimum(outputs, (max_model_len - arrivals["prompt_len"]).clip(0))
        if not (fitted > (outputs > 1)).any():
            raise KVFillError(
                f"no request of {self.name} leaves room for its output within the server's "
                f"--max-model-len, {max_model_len}"
            )
        if cut := int(np.count_nonzero(fitted < outputs)):
            work = "prompt tokens" if only_prefills else "output tokens"
            weights = arrivals["prompt_len"] if only_prefills else 1
            lost = 1 - (fitted * weights).sum() / (outputs * weights).sum()
            requests = counted(cut, "request")
            self.caveats.append(
                SizeKind.TOO_LONG(share=lost, work=work, requests=requests, longest=max_model_len)
            )
        outputs[:] = fitted
        return _decoding(arrivals)

    def _at_rate(self, arrivals: Arrivals, rate: float) -> tuple[Arrivals, float]:
        if timing.sessions_begin_together(arrivals) or not timing.period_of(arrivals):
            seconds = max(POISSON_WINDOWS * self.window, self._longest_life)
            arrivals, period = timing.poisson(arrivals, rate, seconds)
        else:
            arrivals, period = timing.rescaled(arrivals, self._earlier, rate, self.pace)
            is_whole = arrivals["time"][-1] < period and period >= self.window
            if is_whole and not self._is_short(arrivals, period):
                return arrivals, period
        seconds = math.ceil(self.window / period) * period
        return self._looped(arrivals, period, seconds), seconds

    def _as_logged(self, arrivals: Arrivals) -> tuple[Arrivals, float]:
        period, life = timing.period_of(arrivals), arrivals["output_len"].mean() * self.pace
        tick = _rounded_to(arrivals["time"][:PART_REQUESTS])
        if tick:
            self.caveats.append(SizeKind.COARSE_TIMES(seconds=tick))
        if period >= BURST_SECONDS and self._is_short(arrivals, period) and not len(self._earlier):
            self._repeats = not timing.sessions_begin_together(arrivals)
        if self._repeats:
            return self._looped(arrivals, period, period), period
        span = float(arrivals["time"][-1]) - self.start
        if span < life:
            self.caveats.append(SizeKind.SHORT_TRACE(span=span, life=life))
        # As long as it would take if it were repeated. A mere burst lasts as its requests do.
        return arrivals, max(span * len(arrivals) / max(1, len(arrivals) - 1), float(life))

    def _is_short(self, arrivals: Arrivals, period: float) -> bool:
        outputs = arrivals["output_len"]
        reached = np.minimum(outputs, min(round(period / self.pace), timing.LONGEST))
        return bool(reached.sum() < (1 - SHORTFALL) * outputs.sum())

    def _looped(self, arrivals: Arrivals, period: float, seconds: float) -> Arrivals:
        """Earlier laps fill the pool, so that it is full when the first window begins."""
        self._earlier, sessions = arrivals[:0], _longest_run_of_turns(arrivals)
        warm_up = 2 * self._longest_life + min(sessions, LONGEST_WARM_UP_OF_SESSIONS)
        return timing.looped(arrivals, period, self.start - warm_up, self.start + seconds)


def _decoding(arrivals: Arrivals) -> Arrivals:
    decodes = (arrivals["prompt_len"] >= 2) & (arrivals["output_len"] > 0)
    if not decodes.all():
        arrivals = arrivals[decodes]
    if not np.isnan(arrivals["delay"]).all():
        arrivals["delay"][previous_turns(arrivals["session"]) == NO_TURN] = np.nan
    return arrivals


def _rounded_to(times: Floats) -> float | None:
    """The step of a clock that is so coarse that most requests come together with another."""
    ticks = np.unique(times)
    if not MANY_TICKS <= len(ticks) < len(times) / 2:
        return None
    step = float(np.median(np.diff(ticks)))
    return step if step >= COARSE_SECONDS else None


def _longest_run_of_turns(arrivals: Arrivals) -> float:
    """The most seconds from a session's start to a turn with a delay."""
    _, firsts, sessions = np.unique(arrivals["session"], return_index=True, return_inverse=True)
    since: Floats = arrivals["time"] - arrivals["time"][firsts][sessions]
    return float(since[~np.isnan(arrivals["delay"])].max(initial=0))
