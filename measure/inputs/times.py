"""Finds the field that holds a log's times, and their unit, or says what is unclear."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, tzinfo
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvfill.errors import KVFillError
from kvfill.measure.inputs import dates, fields
from kvfill.measure.inputs.columns import NO_NUMBER, Columns
from kvfill.measure.inputs.dates import PER_SECOND
from kvfill.measure.inputs.fields import matching, unit_in
from kvfill.measure.inputs.rows import Bools
from kvfill.measure.inputs.shapes import Shape
from kvfill.measure.inputs.trace_table import Floats, Lengths
from kvfill.measure.prompt_options import PromptOptions

UNIT_WORDS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
GIVE_UNIT = "give --time-unit s, ms, us or ns"
# From 2015 to 2050. No number lies between them in two units.
UNIX_SECONDS, SPREADSHEET_DAYS = (1.42e9, 2.52e9), (42_000, 55_000)
MOST = 0.9
END_EVENT = r"(.*[._ -])?(end|ended|finish|finished|complete|completed|done)"
# A unit that nobody gave is doubted if it makes so many requests come at over so many a second.
MANY_REQUESTS, ABSURD_RATE = 10, 100
# A latency's unit is the one that gives a token so many seconds, as no two units can. So many
# tokens of input take as long as one of output.
TOKEN_SECONDS, INPUTS_A_TOKEN = (0.002, 1.0), 200
# A request may last so many seconds, and so many more for each token.
SLOW_START, SLOW_TOKEN = 10.0, 0.25
# On a clock that starts at 0, the first request comes within so many mean gaps.
FIRST_GAPS = 8
# A trace with no dates and fewer rows was written by hand, and means what it says.
HANDWRITTEN_ROWS = 15


class TimeFault(KVFillError):
    """Only some commands use times, so it stops only those."""


@dataclass
class LogClock:
    key: str
    seconds: Floats  # on the log's own clock; NaN in a row that has none
    words: str  # how they were read
    is_dated: bool = False  # Then they count from 1970.
    zone: tzinfo | None = None


def decimal_in(text: str) -> float:
    number = dates.time_in(text)
    return number if isinstance(number, float) else NO_NUMBER


class TimeReader:
    def __init__(
        self, columns: Columns, shape: Shape, kept: Bools, lengths: Lengths, options: PromptOptions
    ) -> None:
        self._columns, self._shape, self._kept = columns, shape, kept
        (self._inputs, self._outputs), self._options = lengths, options
        self.key: str | None = None  # also where its times cannot be used

    def read(self, path: Path) -> LogClock | None:
        columns = self._columns
        if self._options.time_field:
            self.key = columns.named(self._options.time_field, path)
            return self._times(self.key)
        keys = columns.find(self._shape.time, fields.TIMES)
        keys = [key for key in keys if (columns.has(key) & self._kept).any()]
        for key in keys:
            self.key = key
            if not self._could_be_a_duration(key):
                return self._times(key)
        if self.key:
            raise TimeFault(
                f"`{columns.names[self.key]}` could be how long each request took. Name the field "
                "that says when it arrived with --time-field"
            )
        return None

    def is_end(self, key: str) -> bool:
        """By its name, or as the time of events that say so, with a latency beside it."""
        columns = self._columns
        if matching([key], fields.STARTS) or not columns.find(fields.LATENCIES):
            return bool(matching([key], fields.ENDS, anywhere=True))
        kinds = (
            columns.matches(each, END_EVENT)[self._kept] for each in columns.find(fields.KINDS)
        )
        says_so = "creat" not in key and any(each.all() for each in kinds)
        return says_so or bool(matching([key], fields.ENDS, anywhere=True))

    def latencies(self, times: LogClock) -> tuple[Floats, str] | None:
        """In seconds, and their field, where the log has them beside a start or an end."""
        columns = self._columns
        if not (self.is_end(times.key) or matching([times.key], fields.STARTS, anywhere=True)):
            return None
        vague = filter(self._could_be_a_duration, columns.find(fields.TIMES_OR_DURATIONS))
        for key in (*columns.find(fields.LATENCIES), *vague):
            numbers = columns.numbers(key, decimal_in)
            has = self._kept & (numbers >= 0) & np.isfinite(numbers)
            unit = has.any() and (
                unit_in(columns.names[key]) or self._unit_of_latency(numbers, has)
            )
            if unit and not _unix_scales(numbers[has]).all():
                return np.where(has, numbers / PER_SECOND[unit], np.nan), columns.names[key]
        for key in () if self.is_end(times.key) else columns.find(fields.ENDS):
            with suppress(TimeFault):
                return self._times(key).seconds - times.seconds, columns.names[key]
        return None

    def _unit_of_latency(self, numbers: Floats, has: Bools) -> str | None:
        has = has & (self._outputs > 0)
        tokens = self._outputs[has].sum() + self._inputs[has].sum() / INPUTS_A_TOKEN
        pace = numbers[has].sum() / max(1, tokens)
        low, high = TOKEN_SECONDS
        return next((unit for unit, each in PER_SECOND.items() if low < pace / each < high), None)

    def _could_be_a_duration(self, key: str) -> bool:
        """A bare `time` is no arrival if the log has dates, or if it behaves as durations do."""
        if not matching([key], fields.TIMES_OR_DURATIONS) or self._has_dates(key):
            return False
        if any(map(self._has_dates, self._columns.find(fields.TIMES))):
            return True
        unit = self._options.time_unit or unit_in(self._columns.names[key]) or "ms"
        seconds = self._columns.numbers(key, decimal_in) / PER_SECOND[unit]
        has = self._kept & np.isfinite(seconds)
        return _are_like_durations(seconds[has], np.nan_to_num(self._outputs[has]))

    def _has_dates(self, key: str) -> bool:
        numbers, kinds, _ = self._cells(key, day_first=True)
        return bool((kinds > dates.NUMBER).any() or _unix_scales(numbers).any())

    def _times(self, key: str) -> LogClock:
        numbers, kind, zone = self._parsed(key)
        if np.isnan(numbers).all() and self._kept.any():
            raise TimeFault(f"`{self._columns.names[key]}` is empty")
        if kind != dates.NUMBER:
            return LogClock(key, numbers, "as dates", True, zone)
        name, known = self._columns.names[key], numbers[~np.isnan(numbers)]
        given = self._options.time_unit or unit_in(name)
        scales = _unix_scales(known)
        if np.count_nonzero(scales) > MOST * np.count_nonzero(known):
            units = [unit for unit, each in PER_SECOND.items() if (scales == each).any()]
            if not given or given in units:
                # Each goes by its own size, as writers differ. One that is no date becomes a stray.
                numbers[~np.isnan(numbers)] = np.where(scales, known / scales.clip(1), 0)
                words = f"in {' and '.join(UNIT_WORDS[unit] for unit in units)} since 1970"
                return LogClock(key, numbers, words, True, UTC)
            if known.max() / PER_SECOND[given] > UNIX_SECONDS[1] or _is_absurd(known, given):
                raise TimeFault(
                    f"`{name}` makes no sense in {UNIT_WORDS[given]}, and holds dates in "
                    f"{UNIT_WORDS[units[0]]} since 1970: give --time-unit {units[0]}"
                )
        unit = given or self._unit_of_shape(name, known)
        tool = "" if given else f", as {self._shape.name} writes it"
        return LogClock(key, numbers / PER_SECOND[unit], f"in {UNIT_WORDS[unit]}{tool}")

    def _unit_of_shape(self, name: str, known: Floats) -> str:
        shape, is_whole = self._shape, not (known % 1).any()
        if not is_whole and SPREADSHEET_DAYS[0] < known.min() <= known.max() < SPREADSHEET_DAYS[1]:
            raise TimeFault(
                f"`{name}` looks like a spreadsheet's count of days: save it as dates, such as "
                "2024-05-31 18:15:46.6. Only if it is no such count, give --time-unit"
            )
        # People give these names to their own logs, and vLLM's `timed_trace` has them in seconds.
        is_borrowed = shape.unit == "ms" and not shape.input
        if not shape.unit or (is_borrowed and (self._columns.are_cells or not is_whole)):
            raise TimeFault(f"the unit of `{name}` is not known: {GIVE_UNIT}")
        if is_borrowed and _is_absurd(known, shape.unit):
            rate = (len(known) - 1) / np.ptp(known)
            raise TimeFault(
                f"the unit of `{name}` is not known: in {shape.name}'s milliseconds, "
                f"{1000 * rate:,.0f} requests would come each second, and in seconds {rate:.3g}; "
                "give --time-unit s or ms"
            )
        return shape.unit

    def _parsed(self, key: str) -> tuple[Floats, int, tzinfo | None]:
        """01/02/2024 is read in the order in which every date of the log makes sense."""
        numbers, kinds, zone = self._cells(key, day_first=True)
        if self._columns.has_text(key):
            others, other_kinds, _ = self._cells(key, day_first=False)
            differs = np.abs(numbers - others) > 0
            if (kinds == dates.UNREADABLE).any():
                numbers, kinds = others, other_kinds
            elif differs.any() and not (other_kinds == dates.UNREADABLE).any():
                raise TimeFault(
                    f"{self._columns.shown(key, int(differs.argmax()))}, where the day or the "
                    "month could be first; write dates as 2024-05-31 18:15:46.6"
                )
        if (kinds == dates.UNREADABLE).any():
            shown = self._columns.shown(key, int((kinds == dates.UNREADABLE).argmax()))
            raise TimeFault(f"{shown}; write a number, or a date as 2024-05-31 18:15:46.6")
        # Programs write 0, or the first day of their calendar, for a date that they lack.
        is_set = np.where(kinds == dates.NUMBER, numbers != 0, numbers > 0)
        kind = int(kinds[is_set.argmax()]) if is_set.any() else dates.NUMBER
        unlike = is_set & (kinds != kind)
        if unlike.any():
            raise TimeFault(
                f"{self._columns.shown(key, int(unlike.argmax()))}, but the times before it are "
                f"{dates.KIND_WORDS[kind]}; write them all alike"
            )
        return numbers, kind, zone if kind == dates.ZONED_DATE else None

    def _cells(self, key: str, day_first: bool) -> tuple[Floats, NDArray[np.int8], tzinfo | None]:
        numbers, zone = np.full(self._columns.size, np.nan), None
        kinds = np.zeros_like(numbers, np.int8)
        for rows, chunk in self._columns.chunks(key):
            numbers[rows], kinds[rows], its_zone = dates.times_in(chunk, day_first)
            zone = zone or its_zone
        numbers[~self._kept], kinds[~self._kept] = np.nan, dates.EMPTY
        return numbers, kinds, zone


def _unix_scales(numbers: Floats) -> Floats:
    """For each, how many of it make a second if it is a Unix time, or else 0."""
    scales = np.zeros(len(numbers))
    for each in PER_SECOND.values():
        scales[(numbers > UNIX_SECONDS[0] * each) & (numbers < UNIX_SECONDS[1] * each)] = each
    return scales


def _are_like_durations(seconds: Floats, outputs: Floats) -> bool:
    """One request could take any of them, and they stay clear of 0 or grow with the output."""
    if len(seconds) < HANDWRITTEN_ROWS or seconds.max() > SLOW_START + SLOW_TOKEN * outputs.max():
        return False
    if not (seconds.min() > 0 and np.ptp(seconds)):
        return False
    if seconds.min() > FIRST_GAPS * np.ptp(seconds) / len(seconds):
        return True
    is_unsorted = (np.diff(seconds) < 0).any()
    return bool(is_unsorted and np.ptp(outputs) and np.corrcoef(seconds, outputs)[0, 1] > 0.8)


def _is_absurd(numbers: Floats, unit: str) -> bool:
    seconds = np.ptp(numbers) / PER_SECOND[unit]
    return bool(len(numbers) >= MANY_REQUESTS and 0 < seconds * ABSURD_RATE < len(numbers) - 1)
