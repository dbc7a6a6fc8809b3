"""From the times that a log has to the moments at which its requests arrived."""

from datetime import datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvfill.errors import KVFillError
from kvfill.measure.inputs import clock_faults, selection
from kvfill.measure.inputs.columns import NO_LABEL, Columns
from kvfill.measure.inputs.dates import date_at
from kvfill.measure.inputs.rows import Bools
from kvfill.measure.inputs.selection import Selection
from kvfill.measure.inputs.shapes import Shape
from kvfill.measure.inputs.times import LogTimes, TimeFault, TimeReader
from kvfill.measure.inputs.trace_table import Floats, Ints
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
        outputs: Floats,
        options: PromptOptions,
        path: Path,
    ) -> None:
        self._columns, self._shape, self._chosen = columns, shape, chosen
        self._options, self._path = options, path
        self._times: LogTimes | None = None
        self.latencies: Floats | None = None
        self.fault: str | None = None
        self.period: str | None = None
        self.tick, self.words, self.whole_period = 0.0, "", ""
        self.notices: list[str] = []
        reader = TimeReader(columns, shape, chosen.kept, outputs, options)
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
        if not reader.key and (options.since or options.until):
            raise KVFillError(f"--since and --until need times, and {path} has none (--time-field)")

    @property
    def logged(self) -> Floats | None:
        return self._times.seconds if self._times else None

    def fail(self, fault: str) -> None:
        if self._options.time_field or self._options.since or self._options.until:
            raise KVFillError(f"the times of {self._path} cannot be used: {fault}")
        self._times, self.fault = None, self.fault or fault

    def settle(self, inputs: Floats, outputs: Floats, labels: Ints | None, follows: Bools) -> None:
        """Those that `follows` marks wait for another request, and have no time of their own."""
        times, kept = self._times, self._chosen.kept
        if not times or not kept.any():
            return None
        seconds, name = times.seconds, self._columns.names[times.key]
        seconds[follows | ~kept] = np.nan
        untimed = kept & ~follows & np.isnan(seconds)
        if untimed.any():
            where = self._columns.where(int(untimed.argmax()))
            return self.fail(f"{where}: it has no `{name}`, which others have")
        has_a_clock = not (self._shape.has_own_times or follows.any())
        if has_a_clock:
            self.tick = clock_faults.tick_of(seconds[kept], times.is_dated)
        if self._is_end and self.latencies is not None:
            waits = np.nan_to_num(self.latencies, nan=np.nanmedian(self.latencies[kept]))
            arrived = seconds - waits
        else:
            arrived = seconds
        self.whole_period = f". It runs {self._period_of(arrived, times)}"
        outside = clock_faults.outside_period(times, arrived, self._options)
        self._chosen.drop(outside, selection.OUTSIDE)
        if has_a_clock:
            strays = clock_faults.strays_in(np.where(kept, seconds, np.nan), times.is_dated)
            self._chosen.drop(strays, selection.STRAY)
        if times.is_dated and not times.zone and has_a_clock:
            self._require_one_pass(seconds, times)
        if self.tick and self._times:
            sessions = np.full(np.count_nonzero(kept), NO_LABEL) if labels is None else labels[kept]
            moved = clock_faults.spread(
                seconds[kept], self.tick, inputs[kept], outputs[kept], sessions
            )
            arrived[kept] += moved - seconds[kept]
            self.notices.append(
                f"Its times are cut to {self.tick:.3g} s, so requests are spread over that at random."
            )
        times.seconds = arrived
        return None

    def fill(self, requests: NDArray[np.void], rows: Ints) -> datetime | None:
        """Sets their times, from 0. It returns the date of that, if the log has dates."""
        times, requests["time"] = self._times, np.nan
        if not times or not len(rows):
            return None
        requests["time"] = times.seconds[rows]
        self.period = self._period_of(requests["time"], times)
        first = np.nanmin(requests["time"])
        requests["time"] -= first
        return date_at(first, times.zone) if times.is_dated else None

    def lives(self, rows: Ints, outputs: Ints) -> Floats:
        """How long each was surely in flight, for all that its time may be off."""
        lives = outputs * QUICK_TOKEN
        if self.latencies is not None:
            lives = np.where(np.isnan(self.latencies[rows]), lives, self.latencies[rows])
        is_whole = self.logged is not None and not (self.logged[rows] % 1).any()
        return (lives - max(self.tick, float(is_whole), CLOCK_SLACK)).clip(0)

    def _read_latencies(self, times: LogTimes, reader: TimeReader) -> None:
        name = self._columns.names[times.key]
        self.words = f"`{name}`, {times.words}"
        self.latencies, latency_name = reader.latencies(times) or (None, None)
        if self._is_end and latency_name:
            self.words += f", less `{latency_name}`"
        elif self._is_end and not self._options.time_field:
            raise TimeFault(
                f"`{name}` says when each request ended, which smooths bursts away, and no "
                "latency of a known unit, such as `latency_ms`, is there to take off"
            )

    def _require_one_pass(self, seconds: Floats, times: LogTimes) -> None:
        kept = self._chosen.kept
        place = clock_faults.set_back_at(seconds[kept])
        if place is not None:
            self.fail(
                f"{self._columns.shown(times.key, np.flatnonzero(kept)[place])}, so the clock "
                "went back an hour. Write the dates with their time zone, or choose a period "
                "without that hour with --since or --until. If logs were joined, sort their rows"
            )

    def _period_of(self, seconds: Floats, times: LogTimes) -> str:
        ends = np.nanmin(seconds), np.nanmax(seconds)
        return "from {} to {}".format(*(clock_faults.moment_in_words(at, times) for at in ends))
