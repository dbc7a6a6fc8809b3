"""A file's requests, when they arrive, and the window that is sized for."""

from typing import NamedTuple

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.caveats import Caveat
from kvfill.measure.inputs import arrivals
from kvfill.measure.inputs.trace_table import (
    Floats,
    Trace,
)
from kvfill.measure.sizing.caveats import SizeKind
from kvfill.measure.sizing.config import SizeConfig
from kvfill.measure.sizing.load import Load
from kvfill.measure.sizing.result import TrafficSummary
from kvfill.text import counted

# Of the requests that end before the window, at most the last so many shape its start.
MAX_HISTORY = 50_000
# A turn that waits for another may come so many times sooner than at the target's pace.
MAX_SPEED_UP = 20
# A peak outside the window that is so much higher than any within it gets a warning.
HIGHER_PEAK = 1.25
MANY_TICKS, COARSE_SECONDS = 10, 0.5
PLOTTED_POINTS = 240


class Window(NamedTuple):
    trace: Trace  # all that can bear on it, in the order of arrival
    start: float
    seconds: float
    whole_from: float  # From this time on, `trace` lacks no request that is in flight.


def _rounded_to(times: Floats) -> float | None:
    """The step of a clock that is so coarse that most requests come together with another."""
    ticks = np.unique(times)
    if not MANY_TICKS <= len(ticks) < len(times) / 2:
        return None
    step = float(np.median(np.diff(ticks)))
    return step if step >= COARSE_SECONDS else None


class Traffic:
    """Before any trial, each token is taken to come at the target's pace."""

    def __init__(self, file: Trace, config: SizeConfig, max_model_len: int | None = None) -> None:
        self._file, self._config, self._max_model_len = file, config, max_model_len
        self.pace = config.max_tpot_ms / 1000
        self.caveats: list[Caveat] = []
        self._is_poisson = bool(config.rate) and arrivals.sessions_begin_together(file)
        trace = self._arriving(config.rate, self.caveats)
        load = Load.at_pace(trace, self.pace)
        self.window = self._busiest(trace, load)
        self.summary = self._summary(trace, load)

    def multiplied(self, multiple: float) -> Window:
        """The window, with so many times the users."""
        if multiple == 1:
            return self.window
        if self._is_poisson and self._config.rate:
            trace = self._arriving(self._config.rate * multiple, [])
            return self._busiest(trace, Load.at_pace(trace, self.pace))
        return self.window._replace(trace=arrivals.overlaid(self.window.trace, multiple))

    def _arriving(self, rate: float | None, caveats: list[Caveat]) -> Trace:
        if rate is None:
            trace = arrivals.in_order(self._file, self.pace)
        else:
            at_rate = arrivals.poisson if self._is_poisson else arrivals.rescaled
            trace = at_rate(self._file, rate, self.pace, self._config.window)
        prompts, outputs = trace.requests["prompt_len"], trace.requests["output_len"]
        outputs[prompts < 2] = 0
        if self._max_model_len and (room := self._max_model_len - prompts).min() < outputs.max():
            fitted = np.minimum(outputs, room.clip(0))
            if not (fitted > 1).any():
                raise KVFillError(
                    f"no request of {trace.name} leaves room for its output within the server's "
                    f"--max-model-len, {self._max_model_len}"
                )
            if lost := 1 - fitted.sum() / outputs.sum():
                count = counted(int(np.count_nonzero(fitted < outputs)), "request")
                caveats.append(
                    SizeKind.TOO_LONG(share=lost, requests=count, longest=self._max_model_len)
                )
            outputs[:] = fitted
        return trace if outputs.all() else trace.take(outputs > 0)

    def _busiest(self, trace: Trace, load: Load) -> Window:
        times, sessions = trace.requests["time"], trace.requests["session"]
        seconds = min(self._config.window, load.end - times[0])
        start = load.busiest(seconds, times[0])
        ends, stop = times + trace.requests["output_len"] * self.pace, start + seconds
        whole_from = min(start, times[ends > start].min())
        history = ends[(ends > whole_from) & (ends <= start)]
        if len(history) > MAX_HISTORY:
            whole_from = np.partition(history, -MAX_HISTORY)[-MAX_HISTORY]
        matters = (ends > whole_from) & (times < stop)
        may_follow = ~np.isnan(trace.requests["delay"]) & (times >= stop)
        may_follow &= times < start + MAX_SPEED_UP * seconds
        matters[may_follow] = np.isin(sessions[may_follow], sessions[matters])
        return Window(trace.take(matters), start, float(seconds), float(whole_from))

    def _summary(self, trace: Trace, load: Load) -> TrafficSummary:
        times, lives = trace.requests["time"], trace.requests["output_len"] * self.pace
        start, seconds, span = self.window.start, self.window.seconds, float(np.ptp(times))
        # As long as it would take if it were repeated. A mere burst lasts as its requests do.
        lasts = span * len(trace) / max(1, len(trace) - 1)
        if is_short := lasts < lives.mean():
            lasts = float(lives.mean())
        if is_short and not self._config.rate:
            self.caveats.append(SizeKind.SHORT_TRACE(span=span, life=lasts))
        (highest, at), (within, _) = load.peak(), load.peak(start, start + seconds)
        if highest > HIGHER_PEAK * within:
            self.caveats.append(SizeKind.HIGHER_PEAK(at=at, times=highest / within))
        near = self.window.trace.requests
        if not self._config.rate and (tick := _rounded_to(near["time"])):
            self.caveats.append(SizeKind.COARSE_TIMES(seconds=tick))
        ends = near["time"] + near["output_len"] * self.pace
        decoding = (np.minimum(ends, start + seconds) - np.maximum(near["time"], start)).clip(0)
        tokens, busy_seconds = decoding / self.pace, min(seconds, lasts)
        width = load.end / PLOTTED_POINTS
        edges = np.arange(PLOTTED_POINTS) * width
        return TrafficSummary(
            requests=len(trace),
            seconds=load.end,
            requests_per_s=len(trace) / lasts,
            tokens_per_s=trace.requests["output_len"].sum() / lasts,
            window_start_s=start,
            window_s=seconds,
            window_requests_per_s=(tokens / near["output_len"]).sum() / busy_seconds,
            window_tokens_per_s=tokens.sum() / busy_seconds,
            peak_requests=load.most_requests(start, start + seconds),
            mean_loads=load.mean(edges, width).round().tolist(),
            peak_loads=[round(load.peak(edge, edge + width)[0]) for edge in edges],
        )
