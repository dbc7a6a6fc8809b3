"""From a result to tables, pages and files. Nothing here needs an engine."""

from kvfill.measure.reports.comparison import comparison_report
from kvfill.measure.reports.layout import Report
from kvfill.measure.reports.size import size_report
from kvfill.measure.reports.sweep import sweep_report
from kvfill.measure.results.models import BenchResult
from kvfill.measure.results.size import Measured, SizeResult


def report_of(result: Measured) -> Report:
    if isinstance(result, SizeResult):
        return size_report(result)
    return sweep_report(result) if isinstance(result, BenchResult) else comparison_report(result)
