"""What all plots share."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvfill.text import one_line

STYLE = {
    "text.parse_math": False,  # A name may hold dollar signs.
    "svg.fonttype": "none",  # The browser has fonts for every script.
    "axes.spines.top": False,
    "axes.spines.right": False,
}
MAX_LABEL_CHARS = 64


class Plots(NamedTuple):
    drawn: dict[str, Axes]
    left_out: list[str]


@contextmanager
def drawing() -> Iterator[None]:
    """Whatever the user's own matplotlib settings are."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def new_axes(x_label: str, y_label: str) -> Axes:
    figure = Figure(figsize=(5.6, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(alpha=0.3)
    return axes


def label_of(name: object) -> str:
    text, half = one_line(name), MAX_LABEL_CHARS // 2
    return text if len(text) <= MAX_LABEL_CHARS else f"{text[: half - 1]}…{text[-half:]}"


def as_images(plots: Mapping[str, Axes]) -> dict[str, str]:
    return {caption: _as_image(axes) for caption, axes in plots.items()}


def _as_image(axes: Axes) -> str:
    svg = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
