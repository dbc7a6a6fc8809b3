"""What `size` tells the shared code of its results, and its part of the page."""

from kvfill.measure.results.command import Command, Comparing
from kvfill.measure.results.layout import Page
from kvfill.measure.results.ranking import Ranking
from kvfill.measure.sizing import words
from kvfill.measure.sizing.diff import diff_sizings, sizings_diff_report
from kvfill.measure.sizing.ranking import Sizings, rank_sizings, require_alike
from kvfill.measure.sizing.report import (
    details_table,
    estimates_table,
    hours_table,
    size_report,
    trials_report,
)
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sizing.starts import over_starts

LEFT_OUT = (
    "Prefill, and the transfer of KV to the decode pool. A wait here is no time to first token, "
    "and a server that also prefills needs more replicas.",
    "A router that knows each replica's prefixes.",
    "Spare replicas, for failures and for traffic beyond this trace's.",
)
LISTED_HOURS = 7 * 24


def _page(sizings: Sizings, ranking: Ranking) -> Page:
    """The plots are of the first in the ranking."""
    # matplotlib is slow to import.
    from kvfill.measure.results.canvas import as_images, drawing
    from kvfill.measure.sizing.plots import plots_of

    is_one, best_name = len(sizings) == 1, next(iter([*ranking.winners, *sizings]))
    best, sections = sizings[best_name], {}
    for name, result in sizings.items():
        of = "" if is_one else f" of {name}"
        report = size_report(result)
        estimates, hours = estimates_table(result), hours_table(result)
        sections[f"Measured: trials{of}"] = report._replace(notes=[]) if is_one else report
        sections[f"Measured: details{of}"] = report._replace(table=details_table(result), notes=[])
        if estimates.rows:
            sections[f"Estimated: other questions{of}"] = report._replace(table=estimates, notes=[])
        if name == best_name and 1 < len(hours.rows) <= LISTED_HOURS:
            sections[f"Estimated: each hour{of}"] = report._replace(table=hours, notes=[])
    notes = [*words.measured(best), *words.estimated(best)] if is_one else ranking.notes
    with drawing():
        of = "" if is_one else f", with {best_name}"
        return Page(
            title=trials_report(best).title,
            headlines=words.headlines(best) if is_one else ranking.headlines,
            images=as_images({caption + of: axes for caption, axes in plots_of(best).items()}),
            sections=sections,
            notes=[words.traffic_in_words(best.traffic), *notes],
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
