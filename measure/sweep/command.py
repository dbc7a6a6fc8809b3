"""What `bench` tells the shared code of its results, and its part of the page."""

from collections.abc import Iterator

from kvfill.measure.explain.report import explanation_table
from kvfill.measure.results.command import Command, Comparing
from kvfill.measure.results.layout import Page
from kvfill.measure.results.ranking import Ranking
from kvfill.measure.sweep.columns import steps_table
from kvfill.measure.sweep.diff import diff_sweeps
from kvfill.measure.sweep.diff_report import sweeps_diff_report
from kvfill.measure.sweep.ranking import rank_sweeps
from kvfill.measure.sweep.report import (
    answers,
    explained,
    explanations,
    points_report,
    sweep_report,
)
from kvfill.measure.sweep.result import BenchResult, Sweeps
from kvfill.measure.sweep.starts import over_starts
from kvfill.measure.sweep.upgrade import upgraded


def _page(sweeps: Sweeps, ranking: Ranking) -> Page:
    # matplotlib is slow to import.
    from kvfill.measure.explain.plots import explanation_plot
    from kvfill.measure.results.canvas import as_images, drawing
    from kvfill.measure.sweep.plots import sweep_plots

    first, is_one = next(iter(sweeps.values())), len(sweeps) == 1
    sections = {}
    for name, result in sweeps.items():
        of, report = "" if is_one else f" of {name}", points_report(result)
        sections[f"Points{of}"] = report
        if result.points:
            sections[f"Steps{of}"] = report._replace(table=steps_table(result), notes=[])
        parts = explanation_table(explained(result))
        if parts.rows:
            sections[f"Parts of a step{of}"] = report._replace(
                table=parts, notes=explanations(result)
            )
    searched = answers(first) if is_one and ranking.target == first.provenance.target else []
    models = dict.fromkeys(result.provenance.model for result in sweeps.values())
    subject = ", ".join(models) if len(models) < 3 else f"{len(models)} models"
    if not is_one:
        subject += f" in {len(sweeps)} configurations"
    with drawing():
        plots = sweep_plots(sweeps, ranking.target)
        parts_plot = explanation_plot({name: explained(each) for name, each in sweeps.items()})
        return Page(
            title=f"Decode speed of {subject}",
            headlines=searched or ranking.headlines,
            images=as_images(plots.drawn | parts_plot.drawn),
            sections=sections,
            notes=[] if searched else ranking.notes,
            left_out=[*_not_measured(sweeps), *plots.left_out, *parts_plot.left_out],
        )


def _not_measured(sweeps: Sweeps) -> Iterator[str]:
    yield (
        "Prefill. Only steps in which the whole batch decodes are timed, as on a decode instance. "
        "A server that also prefills is slower, and admission here is no real time to first token."
    )
    yield "Queueing, and the transfer of KV from a prefill instance."
    provenances = [result.provenance for result in sweeps.values()]
    if any((each.starts or 1) == 1 for each in provenances):
        yield "What differs from one start of an engine to the next, which --starts would measure."
    if any(not each.url and (each.data_parallel_size or 1) == 1 for each in provenances):
        yield "The server's front end, where kvfill ran the engine itself: detokenizing and HTTP."


BENCH = Command(
    "bench",
    BenchResult,
    "points",
    sweep_report,
    _page,
    Comparing(rank_sweeps, diff_sweeps, sweeps_diff_report, over_starts),
    upgraded,
)
