"""What the terminal and the HTML page both show."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Row = TypeVar("Row")
Whole = TypeVar("Whole")
Taken = TypeVar("Taken", contravariant=True)


@dataclass(frozen=True)
class Column(Generic[Taken]):
    heading: str
    meaning: str
    cell: Callable[[Taken], str | float | None]  # None where a row has no such figure

    def of(self, part: Callable[[Whole], Taken]) -> "Column[Whole]":
        """The same column, for a table whose rows hold this one's."""
        return Column(self.heading, self.meaning, lambda whole: self.cell(part(whole)))


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # These first ones are aligned left, and the rest right.
    meanings: Mapping[str, str] = {}  # by heading


class Report(NamedTuple):
    title: str
    table: Table
    warnings: Sequence[str]
    notes: Sequence[str]


def table_of(columns: Sequence[Column[Row]], rows: Sequence[Row], text_columns: int = 1) -> Table:
    """A column that no row has a figure for is left out."""
    used = [column for column in columns if any(column.cell(row) is not None for row in rows)]
    return Table(
        [column.heading for column in used],
        [[_cell(column.cell(row)) for column in used] for row in rows],
        text_columns,
        {column.heading: column.meaning for column in used},
    )


def _cell(value: str | float | None) -> str:
    return str(value) if isinstance(value, str | int) else optional_figure(value)


def figure(value: float, like: float | None = None) -> str:
    """Three significant digits or more, and no exponent; or as many decimals as `like` gets."""
    size = value if like is None else like
    return f"{value:.{0 if size >= 100 else 1 if size >= 10 else 2}f}"


def optional_figure(value: float | None) -> str:
    return "-" if value is None else figure(value)


def with_interval(value: float, low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return figure(value)
    if high > 1.5 * value:  # It is then far from even about the value.
        return f"{figure(value)} ({figure(low)} to {figure(high)})"
    return f"{figure(value)} ± {figure(max(high - value, value - low), like=value)}"


def share(value: float | None) -> str | None:
    return None if value is None else f"{value:.{1 if value < 0.1 else 0}%}"


def listed(words: Sequence[object]) -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} and {last}" if others else last


def shown(value: object) -> str:
    """A field of a provenance."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "-" if value in (None, "") else str(value)


class Page(NamedTuple):
    """What a command puts on the page, beside the ranking, the warnings and the provenance."""

    title: str
    headlines: Sequence[str]
    images: Mapping[str, str]  # by their captions
    sections: Mapping[str, Report]  # by their headings
    notes: Sequence[str] = ()
    left_out: Sequence[str] = ()


def evenly(items: list[Row], most: int) -> list[Row]:
    """Up to `most` of them, evenly from the first to the last."""
    if len(items) <= most:
        return items
    return [items[round(at * (len(items) - 1) / (most - 1))] for at in range(most)]
