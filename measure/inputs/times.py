"""Reads a trace's arrival times, and knows their unit only where the file shows it."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from kvfill.errors import KVFillError
from kvfill.measure.inputs.fields import UNIT_ENDING, last_part
from kvfill.measure.prompt_options import PromptOptions


class Unit(NamedTuple):
    seconds: float
    words: str


UNITS = {
    "s": Unit(1.0, "in seconds"),
    "ms": Unit(1e-3, "in milliseconds"),
    "us": Unit(1e-6, "in microseconds"),
    "ns": Unit(1e-9, "in nanoseconds"),
}
DATES = Unit(1.0, "as dates")
# The seconds from 1970 to 2015 and to 2050. No number lies between them in two units.
UNIX_TIMES = (1.42e9, 2.52e9)
# A time's field, a field that shows which tool wrote it, and that tool's unit.
KNOWN_UNITS = (
    ("timestamp", "parent_chat_id", "s", "Bailian"),
    ("timestamp", "request_tokens", "s", "BurstGPT"),
    ("arrived_at", "num_prefill_tokens", "s", "Vidur"),
    ("t", "in", "s", "kv-cache-tester"),
    ("start_times", "input_lens", "s", "vLLM"),
    ("timestamp", "hash_ids", "ms", "Mooncake"),
    ("timestamp", "input_length", "ms", "Mooncake"),
    ("timestamp", "text_input", "ms", "aiperf"),
)
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
# Before exactly three digits, a comma could also mark thousands.
DECIMAL_COMMA = re.compile(r"-?\d+,(\d{1,2}|\d{4,})|0,\d+")


class Clock:
    """Only some commands use times, so a fault in them is kept until one asks."""

    def __init__(self, options: PromptOptions) -> None:
        self._options = options
        self.field: str | None = None
        self.unit: Unit | None = None
        self.fault: str | None = None
        self._kind: str | None = None
        self._needs_whole_numbers = False

    def read(
        self, value: object, name: str, where: str, others: Collection[str], is_row: bool
    ) -> float | None:
        """In `unit`. `others` are the record's fields, and `is_row` says that it is a table's."""
        number, kind = _parsed(value)
        if number is None or name != (self.field or name) or kind != (self._kind or kind):
            self.field = self.field or name
            shown = f"{name} is {str(value)[:40]!r}"
            if number is None:
                self._fail(f"{where}: {shown}; write a number, or a date as 2024-05-31 18:15:46.6")
            else:
                self._fail(
                    f"{where}: {shown}, but the times before it are {self._kind} in "
                    f"`{self.field}`; write them all alike"
                )
            return None
        if self._kind is None:
            self.field, self._kind = name, kind
            self.unit = self._unit_of(number, name, others, is_row) if kind == "numbers" else DATES
        if self._needs_whole_numbers and number % 1:
            self.unit = None
        return number

    def delay_in_seconds(self, value: object, name: str, where: str) -> float:
        """aiperf's `delay` is in milliseconds."""
        number, kind = _parsed(value)
        if number is None or kind != "numbers" or number < 0:
            self._fail(f"{where}: {name} is {str(value)[:40]!r}; write a number of 0 or more")
            return 0.0
        return number * UNITS[_unit_in_name(name) or self._options.time_unit or "ms"].seconds

    @property
    def question(self) -> str | None:
        """What keeps the times from being used, if anything does."""
        if self.fault or self.unit or not self.field:
            return self.fault
        return f"the unit of `{self.field}` is not known: give --time-unit s, ms, us or ns"

    def _fail(self, fault: str) -> None:
        if self._options.time_field:
            raise KVFillError(fault)
        self.fault = self.fault or fault

    def _unit_of(
        self, first: float, name: str, others: Collection[str], is_row: bool
    ) -> Unit | None:
        if given := self._options.time_unit or _unit_in_name(name):
            return UNITS[given]
        for unit in UNITS.values():
            if UNIX_TIMES[0] < first * unit.seconds < UNIX_TIMES[1]:
                return unit._replace(words=f"{unit.words} since 1970")
        for field, beside, short, tool in KNOWN_UNITS:
            if last_part(name) == field and beside in others:
                # People give Mooncake's names to their own logs, which are often in seconds.
                # Its own files are JSON, with whole numbers.
                self._needs_whole_numbers = short == "ms"
                if is_row and short == "ms":
                    return None
                return UNITS[short]._replace(words=f"{UNITS[short].words}, as {tool} writes it")
        return None


def _unit_in_name(name: str) -> str | None:
    ending = UNIT_ENDING.search(name)
    return ending.lastgroup if ending else None


def _parsed(value: object) -> tuple[float | None, str]:
    """A finite number, and what kind of time it came from."""
    if isinstance(value, str):
        value = value.strip()
        if DECIMAL_COMMA.fullmatch(value) or NUMBER.fullmatch(value):
            value = float(value.replace(",", "."))
        else:
            with suppress(ValueError):
                value = datetime.fromisoformat(value.removesuffix(" UTC").replace("/", "-"))
    if isinstance(value, datetime):
        if value.tzinfo:
            return value.timestamp(), "dates with a time zone"
        return value.replace(tzinfo=UTC).timestamp(), "dates with no time zone"
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30:
        return float(value), "numbers"
    return None, "numbers"
