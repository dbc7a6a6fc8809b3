"""A result as one HTML file that needs no other."""

import base64
import io
import json
from importlib.resources import files

import jinja2
from matplotlib.figure import Figure

from kvfill.measure.reports import report_of
from kvfill.measure.reports.plots import comparison_plots, sweep_plots
from kvfill.measure.results import BenchResult, CompareResult


def to_html(result: BenchResult | CompareResult) -> str:
    if isinstance(result, BenchResult):
        plots = sweep_plots([point.model_dump() for point in result.points])
    else:
        plots = comparison_plots(result.model_dump()["runs"], result.tolerance)
    source = files("kvfill.measure.reports").joinpath("report.html").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True)
    return template.render(
        report=report_of(result),
        provenance={
            key: json.dumps(value) if isinstance(value, dict | list) else value
            for key, value in result.provenance.model_dump(exclude_none=True).items()
        },
        plots={caption: _as_image(figure) for caption, figure in plots.items()},
    )


def _as_image(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
