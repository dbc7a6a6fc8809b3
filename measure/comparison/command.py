"""What `compare` tells the shared code of its results, and its part of the page."""

from collections.abc import Mapping

from kvfill.measure.comparison.report import comparison_report
from kvfill.measure.comparison.result import CompareResult
from kvfill.measure.results.command import Command
from kvfill.measure.results.layout import Page
from kvfill.measure.results.ranking import Ranking


def _page(results: Mapping[str, CompareResult], ranking: Ranking) -> Page:
    # matplotlib is slow to import.
    from kvfill.measure.comparison.plots import comparison_plots
    from kvfill.measure.results.canvas import as_images, drawing

    (result,) = results.values()
    report = comparison_report(result)
    with drawing():
        images = as_images(comparison_plots(result))
    return Page(report.title, report.notes, images, {"Runs": report._replace(notes=[])})


COMPARE = Command("compare", CompareResult, "runs", comparison_report, _page)
