"""From a result to tables, pages and files. Nothing here needs an engine."""

from kvfill.measure.comparison.report import comparison_report
from kvfill.measure.results.layout import Report
from kvfill.measure.results.models import BenchResult
from kvfill.measure.sizing.report import size_report
from kvfill.measure.sizing.result import Measured, SizeResult
from kvfill.measure.sweep.report import sweep_report


def report_of(result: Measured) -> Report:
    if isinstance(result, SizeResult):
        return size_report(result)
    return sweep_report(result) if isinstance(result, BenchResult) else comparison_report(result)
