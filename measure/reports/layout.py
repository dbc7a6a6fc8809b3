"""What the terminal and the HTML page both show."""

import json
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # These first ones are aligned left, and the rest right.


class Report(NamedTuple):
    title: str
    table: Table
    warnings: Sequence[str]
    notes: Sequence[str]


def figure(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def optional_figure(value: float | None) -> str:
    return "-" if value is None else figure(value)


def shown(value: object) -> str:
    """A field of a provenance."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "-" if value in (None, "") else str(value)
