"""From the times that a log has to the moments at which its requests arrived."""

from datetime import datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvfill.errors import KVFillError
from kvfill.measure.inputs import clock_faults, selection
from kvfill.measure.inputs.columns import Columns
from kvfill.measure.inputs.dates import date_at
from kvfill.measure.inputs.rows import Bools
from kvfill.measure.inputs.selection import Selection
from kvfill.measure.inputs.shapes import Shape
from kvfill.measure.inputs.times import HANDWRITTEN_ROWS, LogClock, TimeFault, TimeReader
from kvfill.measure.inputs.trace_table import Floats, Ints, Lengths
from kvfill.measure.prompt_options import PromptOptions

# Where a log has no latencies, a request is taken to last at least so many seconds a token.
QUICK_TOKEN = 0.01
CLOCK_SLACK = 0.05


class LogArrivals:
    """Its arrays have a value for each row of the file."""

    def __init__(
        self,
        columns: Columns,
        shape: Shape,
        chosen: Selection,
        lengths: Lengths,
        options: PromptOptions,
        path: Path,
    ) -> None:
        self._columns, self._shape, self._chosen = columns, shape, chosen
        self._options, self._path = options, path
        self._times: LogClock | None = None
        self._latencies: Floats | None = None
        self._since = -np.inf
        self.fault: str | None = None
        self.period: str | None = None
        self._tick, self._is_end, self.words = 0.0, False, ""
        self.notices: list[str] = []
        reader = TimeReader(columns, shape, chosen.kept, lengths, options)
        try:
            self._times = reader.read(path)
            self._is_end = bool(self._times and reader.is_end(self._times.key))
            if self._times:
                self._read_latencies(self._times, reader)
        except TimeFault as fault:
            self.fail(str(fault))
        self.has_time = columns.has(reader.key) if reader.key else np.zeros(columns.size, np.bool_)
        if reader.key and not self.words:
            self.words = f"`{columns.names[reader.key]}`"
        if not reader.key and options.has_period:
            raise KVFillError(f"--since and --until need times, and {path} has none (--time-field)")

    @property
    def logged(self) -> Floats | None:
        return self._times.seconds if self._times else None

    def fail(self, fault: str) -> None:
        if self._options.time_field or self._options.has_period:
            raise KVFillError(f"the times of {self._path} cannot be used: {fault}")
        self._times, self.fault = None, self.fault or fault

    def choose_period(self, warm_up: float) -> None:
        """So many seconds before it are kept too."""
        if self._times and self._options.has_period and self._chosen.kept.any():
            arrived = self._times.seconds - self._waits()
            self.period = self._period_of(arrived, self._times)
            self._since, until = clock_faults.period_in(self._options, self._times)
            outside = (arrived < self._since - warm_up) | (arrived >= until)
            self._chosen.drop(outside, selection.OUTSIDE)

    def mend_clock(self, lengths: Lengths, labels: Ints | None, follows: Bools) -> None:
        """Those that `follows` marks wait for another request, and have no time of their own."""
        times, kept = self._times, self._chosen.kept
        if not times or not kept.any():
            return
        seconds, name = times.seconds, self._columns.names[times.key]
        seconds[follows | ~kept] = np.nan
        untimed = kept & ~follows & np.isnan(seconds)
        if untimed.any():
            where = self._columns.where(int(untimed.argmax()))
            self.fail(f"{where}: it has no `{name}`, which others have")
            return
        is_handwritten = not times.is_dated and np.count_nonzero(kept) < HANDWRITTEN_ROWS
        if self._shape.has_own_times or follows.any() or is_handwritten:
            return
        self._chosen.drop(clock_faults.strays_in(seconds, times.is_dated), selection.STRAY)
        if times.is_dated and not times.zone:
            self._require_one_pass(seconds, times)
        self._tick = clock_faults.tick_of(seconds[kept], times.is_dated)
        if self._tick and self._times:
            clock_faults.spread(seconds, self._tick, lengths, labels)
            self.notices.append(
                f"Its times are cut to {self._tick:.5g} s, so requests are spread over that."
            )

    def fill(self, requests: NDArray[np.void], rows: Ints) -> datetime | None:
        """Sets their times, from the period's first. It returns that one's date, if it has any."""
        times, requests["time"] = self._times, np.nan
        if not times or not len(rows):
            return None
        if self._is_end:
            times.seconds -= self._waits()
        requests["time"] = times.seconds[rows]
        self.period = self._period_of(requests["time"], times)
        first = requests["time"].min(where=requests["time"] >= self._since, initial=np.inf)
        if first == np.inf:
            raise KVFillError(f"no request of {self._path} is between --since and --until")
        requests["time"] -= first
        return date_at(first, times.zone) if times.is_dated else None

    def lives(self, rows: Ints, outputs: Ints) -> Floats:
        """How long each was surely in flight, for all that its time may be off."""
        lives = outputs * QUICK_TOKEN
        if self._latencies is not None:
            lives = np.where(np.isnan(self._latencies[rows]), lives, self._latencies[rows])
        is_whole = self.logged is not None and not (self.logged[rows] % 1).any()
        return (lives - max(self._tick, float(is_whole), CLOCK_SLACK)).clip(0)

    def _waits(self) -> Floats | float:
        """From each arrival to its logged time. An empty latency is the others' median."""
        if not self._is_end or self._latencies is None:
            return 0.0
        return np.where(np.isnan(self._latencies), np.nanmedian(self._latencies), self._latencies)

    def _read_latencies(self, times: LogClock, reader: TimeReader) -> None:
        name = self._columns.names[times.key]
        self.words = f"`{name}`, {times.words}"
        self._latencies, latency_name = reader.latencies(times) or (None, None)
        if self._is_end and latency_name:
            self.words += f", less `{latency_name}`"
        elif self._is_end and not self._options.time_field:
            raise TimeFault(
                f"`{name}` says when each request ended, which smooths bursts away, and no "
                "latency of a known unit, such as `latency_ms`, is there to take off"
            )

    def _require_one_pass(self, seconds: Floats, times: LogClock) -> None:
        kept = self._chosen.kept
        place = clock_faults.set_back_at(seconds[kept])
        if place is not None:
            self.fail(
                f"{self._columns.shown(times.key, np.flatnonzero(kept)[place])}, so the clock "
                "went back an hour. Write the dates with their time zone, or choose a period "
                "without that hour with --since or --until. If logs were joined, sort their rows"
            )

    def _period_of(self, seconds: Floats, times: LogClock) -> str:
        ends = np.nanmin(seconds), np.nanmax(seconds)
        return "from {} to {}".format(*(clock_faults.moment_in_words(at, times) for at in ends))
