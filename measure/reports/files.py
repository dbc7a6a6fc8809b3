"""Writes results as JSON, CSV and HTML."""

import base64
import csv
import io
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from kvfill.cli.console import Table

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Report(NamedTuple):
    """What the terminal and the HTML page both show."""

    title: str
    table: Table
    notes: Sequence[str]
    provenance: Mapping[str, Any]


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_csv(path: Path, columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def write_html(path: Path, report: Report, plots: Mapping[str, Any]) -> None:
    """`plots` are matplotlib figures by their captions."""
    import jinja2

    source = files("kvfill.measure.reports").joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(
        report=report,
        provenance={key: _as_text(value) for key, value in report.provenance.items()},
        plots={caption: _as_image(figure) for caption, figure in plots.items()},
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, dict | list) else value


def _cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    value = _as_text(value)
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def _as_image(figure: Any) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
