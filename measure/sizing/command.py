"""What `size` tells the shared code of its results, and its part of the page."""

from kvfill.measure.results.command import Command, Comparing
from kvfill.measure.results.layout import Page
from kvfill.measure.results.ranking import Ranking
from kvfill.measure.sizing import words
from kvfill.measure.sizing.diff import diff_sizings, sizings_diff_report
from kvfill.measure.sizing.findings import findings
from kvfill.measure.sizing.headlines import AT_LENGTH, LEFT_OUT, headlines
from kvfill.measure.sizing.ranking import Sizings, rank_sizings, require_alike
from kvfill.measure.sizing.report import (
    details_table,
    estimates_table,
    hours_table,
    size_report,
)
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sizing.starts import over_starts

NO_SUCH_ROUTER = "A router that knows each replica's prefixes."
LISTED_HOURS = 7 * 24


def _page(sizings: Sizings, ranking: Ranking) -> Page:
    """The plots are of the first in the ranking."""
    # matplotlib is slow to import.
    from kvfill.measure.results.canvas import as_images, drawing
    from kvfill.measure.sizing.plots import plots_of

    is_one, best_names = len(sizings) == 1, ranking.winners or list(sizings)[:1]
    best, sections, plotted = sizings[best_names[0]], {}, {}
    for name, result in sizings.items():
        report = size_report(result)
        of = "" if is_one else f" of {name}"
        sections[f"Measured: trials{of}"] = report._replace(notes=[]) if is_one else report
        for role, pool in result.pools.items() or [(None, result)]:
            its = f"{of}, for {role}" if role else of
            tables = {f"Measured: details{its}": details_table(pool)}
            tables[f"Estimated: other questions{its}"] = estimates_table(pool)
            if name in best_names:
                plotted[its.replace(" of ", ", with ", 1)] = pool
                if 1 < len((hours := hours_table(pool)).rows) <= LISTED_HOURS:
                    tables[f"Estimated: each hour{its}"] = hours
            for heading, table in tables.items():
                if table.rows:
                    sections[heading] = report._replace(table=table, notes=[])
    roles = [sizings[name].provenance.role for name in best_names]
    whole = roles[0] if len(roles) == 1 else "split"
    with drawing():
        plots = {x + of: axes for of, pool in plotted.items() for x, axes in plots_of(pool).items()}
        return Page(
            title=size_report(best).title,
            headlines=headlines(best) if is_one else ranking.headlines,
            images=as_images(plots),
            sections=sections,
            notes=[
                words.traffic_in_words(best.traffic, best.provenance.role),
                *(findings(best) if is_one else ranking.notes),
            ],
            left_out=[*(AT_LENGTH[each] for each in LEFT_OUT[whole]), NO_SUCH_ROUTER],
        )


SIZE = Command(
    "size",
    SizeResult,
    "trials",
    size_report,
    _page,
    Comparing(rank_sizings, diff_sizings, sizings_diff_report, over_starts, require_alike),
)
