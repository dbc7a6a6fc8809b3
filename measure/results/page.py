"""Results as one HTML file that needs no other."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

import jinja2
from matplotlib.axes import Axes

from kvfill.measure.api import size
from kvfill.measure.comparison.plots import comparison_plots
from kvfill.measure.comparison.report import comparison_report
from kvfill.measure.explain.plots import explanation_plot
from kvfill.measure.explain.report import explanation_table, sentences
from kvfill.measure.results.canvas import as_image, drawing
from kvfill.measure.results.layout import Report, Table, shown
from kvfill.measure.results.models import BenchResult, Provenance
from kvfill.measure.sizing.plots import traffic_plot, trial_plots
from kvfill.measure.sizing.ranking import Sizings, rank_sizings
from kvfill.measure.sizing.result import Measured, SizeResult
from kvfill.measure.sweep.columns import steps_table
from kvfill.measure.sweep.plots import sweep_plots
from kvfill.measure.sweep.ranking import rank, warnings_of
from kvfill.measure.sweep.report import answers, points_report
from kvfill.measure.sweep.series import Sweeps


def to_html(result: Measured) -> str:
    if isinstance(result, BenchResult):
        return sweeps_page({"": result})
    if isinstance(result, SizeResult):
        return sizings_page({"": result})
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


def sweeps_page(sweeps: Sweeps, max_tpot_ms: float | None = None, notes: Sequence[str] = ()) -> str:
    """`notes` follow those of the ranking."""
    is_one, ranking = len(sweeps) == 1, rank(sweeps, max_tpot_ms)
    sections = {}
    for name, result in sweeps.items():
        of, report = "" if is_one else f" of {name}", points_report(result)
        sections[f"Points{of}"] = report
        if result.points:
            sections[f"Steps{of}"] = report._replace(table=steps_table(result), notes=[])
        if (parts := explanation_table(result)).rows:
            sections[f"Parts of a step{of}"] = report._replace(table=parts, notes=sentences(result))
    searched = answers(*sweeps.values()) if is_one and not max_tpot_ms else []
    models = dict.fromkeys(result.provenance.model for result in sweeps.values())
    subject = ", ".join(models) if len(models) < 3 else f"{len(models)} models"
    if not is_one:
        subject += f" in {len(sweeps)} configurations"
    with drawing():
        plots, parts_plot = sweep_plots(sweeps, ranking.target), explanation_plot(sweeps)
        return _render(
            plots.drawn | parts_plot.drawn,
            {name: result.provenance for name, result in sweeps.items()},
            title=f"Decode speed of {subject}",
            headlines=searched or ranking.headlines,
            answers=None if is_one else ranking.table,
            serve_lines={} if is_one else ranking.serve_lines,
            notes=[*([] if searched else ranking.notes), *notes],
            warnings=warnings_of(sweeps),
            sections=sections,
            left_out=[*_not_measured(sweeps), *plots.left_out, *parts_plot.left_out],
        )


def sizings_page(sizings: Sizings, notes: Sequence[str] = ()) -> str:
    """`notes` follow those of the ranking. The plots are of the first in it."""
    is_one, ranking = len(sizings) == 1, rank_sizings(sizings)
    best_name = next(iter([*ranking.winners, *sizings]))
    best, sections = sizings[best_name], {}
    for name, result in sizings.items():
        of = "" if is_one else f" of {name}"
        report = (size.trials_report if is_one else size.size_report)(result)
        sections[f"Trials{of}"] = report
        sections[f"Details{of}"] = report._replace(table=size.details_table(result), notes=[])
    with drawing():
        of = "" if is_one else f", with {best_name}"
        plots = {caption + of: axes for caption, axes in trial_plots(best).items()}
        return _render(
            traffic_plot(best.traffic) | plots,
            {name: result.provenance for name, result in sizings.items()},
            title=size.trials_report(best).title,
            headlines=size.answers(best) if is_one else ranking.headlines,
            answers=None if is_one else ranking.table,
            serve_lines={} if is_one else ranking.serve_lines,
            notes=[size.window_in_words(best.traffic), *([] if is_one else ranking.notes), *notes],
            warnings=warnings_of(sizings),
            sections=sections,
            left_out=size.LEFT_OUT,
        )


def _not_measured(sweeps: Sweeps) -> Iterator[str]:
    yield (
        "Prefill. Only steps in which the whole batch decodes are timed, as on a decode instance. "
        "A server that also prefills is slower, and admission here is no real time to first token."
    )
    yield "Queueing, and the transfer of KV from a prefill instance."
    provenances = [result.provenance for result in sweeps.values()]
    if any((each.starts or 1) == 1 for each in provenances):
        yield "What differs from one start of an engine to the next, which --starts would cover."
    if any(not each.url and (each.data_parallel_size or 1) == 1 for each in provenances):
        yield "The server's front end, where kvfill ran the engine itself: detokenizing and HTTP."


def _render(
    plots: Mapping[str, Axes],
    provenances: Mapping[str, Provenance],
    sections: Mapping[str, Report],
    **content: object,
) -> str:
    fields = [provenance.model_dump() for provenance in provenances.values()]
    rows: dict[str, Sequence[str]] = {
        key: [shown(each[key]) for each in fields] for key in fields[0]
    }
    differs = {key: row for key, row in rows.items() if len(set(row)) > 1}
    source = files("kvfill.measure.results").joinpath("report.html").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True)
    return template.render(
        plots={caption: as_image(axes) for caption, axes in plots.items()},
        differences=Table(
            ["", *differs], list(zip(provenances, *differs.values(), strict=True)), len(differs) + 1
        ),
        sections=sections,
        meanings={
            key: text for each in sections.values() for key, text in each.table.meanings.items()
        },
        provenance={
            key: row[0] for key, row in rows.items() if key not in differs and row[0] != "-"
        },
        **content,
    )
