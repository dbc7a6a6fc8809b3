"""What `size` tells the shared code of its results, and its part of the page."""

from kvfill.measure.results.command import Command, Comparing
from kvfill.measure.results.layout import Page
from kvfill.measure.results.ranking import Ranking
from kvfill.measure.sizing.diff import diff_sizings, sizings_diff_report
from kvfill.measure.sizing.ranking import Sizings, rank_sizings, require_alike
from kvfill.measure.sizing.report import (
    LEFT_OUT,
    answers,
    details_table,
    size_report,
    trials_report,
    window_in_words,
)
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sizing.starts import over_starts


def _page(sizings: Sizings, ranking: Ranking) -> Page:
    """The plots are of the first in the ranking."""
    # matplotlib is slow to import.
    from kvfill.measure.results.canvas import as_images, drawing
    from kvfill.measure.sizing.plots import traffic_plot, trial_plots

    is_one, best_name = len(sizings) == 1, next(iter([*ranking.winners, *sizings]))
    best, sections = sizings[best_name], {}
    for name, result in sizings.items():
        of = "" if is_one else f" of {name}"
        report = (trials_report if is_one else size_report)(result)
        sections[f"Trials{of}"] = report
        sections[f"Details{of}"] = report._replace(table=details_table(result), notes=[])
    with drawing():
        of = "" if is_one else f", with {best_name}"
        plots = {caption + of: axes for caption, axes in trial_plots(best).items()}
        return Page(
            title=trials_report(best).title,
            headlines=answers(best) if is_one else ranking.headlines,
            images=as_images(traffic_plot(best.traffic) | plots),
            sections=sections,
            notes=[window_in_words(best.traffic), *([] if is_one else ranking.notes)],
            left_out=LEFT_OUT,
        )


SIZE = Command(
    "size",
    SizeResult,
    "trials",
    size_report,
    _page,
    Comparing(rank_sizings, diff_sizings, sizings_diff_report, over_starts, require_alike),
)
