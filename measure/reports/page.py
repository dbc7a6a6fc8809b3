"""Results as one HTML file that needs no other."""

from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2
from matplotlib.axes import Axes

from kvfill.measure.reports import summary
from kvfill.measure.reports.canvas import as_image, drawing
from kvfill.measure.reports.comparison import comparison_report
from kvfill.measure.reports.comparison_plots import comparison_plots
from kvfill.measure.reports.layout import Table, shown
from kvfill.measure.reports.series import Sweeps
from kvfill.measure.reports.sweep import answers, sweep_report
from kvfill.measure.reports.sweep_plots import sweep_plots
from kvfill.measure.results.models import BenchResult, CompareResult, Provenance


def to_html(result: BenchResult | CompareResult) -> str:
    if isinstance(result, BenchResult):
        return sweeps_page({"": result})
    report = comparison_report(result)
    with drawing():
        return _render(
            comparison_plots(result),
            {"": result.provenance},
            title=report.title,
            headlines=report.notes,
            warnings=report.warnings,
            sections={"Runs": report._replace(notes=[])},
        )


def sweeps_page(sweeps: Sweeps) -> str:
    is_one = len(sweeps) == 1
    sections = {}
    for name, result in sweeps.items():
        report, answered = sweep_report(result), set(answers(result))
        notes = [note for note in report.notes if note not in answered]
        sections["Points" if is_one else f"Points of {name}"] = report._replace(notes=notes)
    models = dict.fromkeys(result.provenance.model for result in sweeps.values())
    subject = ", ".join(models) if len(models) < 3 else f"{len(models)} models"
    with drawing():
        plots = sweep_plots(sweeps)
        return _render(
            plots.drawn,
            {name: result.provenance for name, result in sweeps.items()},
            title=f"Decode speed of {subject}" + f" in {len(sweeps)} configurations" * (not is_one),
            headlines=summary.headlines(sweeps),
            answers=None if is_one else summary.answer_table(sweeps),
            warnings=_warnings(sweeps),
            sections=sections,
            meanings=summary.meanings([report.table for report in sections.values()]),
            left_out=[*summary.not_measured(sweeps), *plots.left_out],
        )


def _warnings(sweeps: Sweeps) -> list[str]:
    """Each once, after the configurations that have it."""
    names: dict[str, list[str]] = {}
    for name, result in sweeps.items():
        cut_short = ["The sweep is not complete."] * (result.complete is False)
        for warning in dict.fromkeys([*cut_short, *result.warnings]):
            names.setdefault(warning, []).append(name)
    return [
        warning if len(having) == len(sweeps) else f"{', '.join(having)}: {warning}"
        for warning, having in names.items()
    ]


def _render(
    plots: Mapping[str, Axes], provenances: Mapping[str, Provenance], **content: object
) -> str:
    fields = [provenance.model_dump() for provenance in provenances.values()]
    rows: dict[str, Sequence[str]] = {
        key: [shown(each[key]) for each in fields] for key in fields[0]
    }
    differs = {key: row for key, row in rows.items() if len(set(row)) > 1}
    source = files("kvfill.measure.reports").joinpath("report.html").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True)
    return template.render(
        plots={caption: as_image(axes) for caption, axes in plots.items()},
        differences=Table(
            ["", *provenances], [[key, *row] for key, row in differs.items()], len(provenances) + 1
        ),
        provenance={
            key: row[0] for key, row in rows.items() if key not in differs and row[0] != "-"
        },
        **content,
    )
