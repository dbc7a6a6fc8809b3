"""Runs a measurement, and shows and saves what it finished, however it ends."""

from collections.abc import Callable, Collection
from typing import TypeVar

from kvfill.cli.console import engine_screen, print_lines, print_table
from kvfill.measure.config import TimingConfig
from kvfill.measure.progress import OnProgress, Progress, warning_notice
from kvfill.measure.reports import report_of
from kvfill.measure.reports.layout import Report
from kvfill.measure.reports.saving import ResultFiles

ConfigType = TypeVar("ConfigType", bound=TimingConfig)
ResultType = TypeVar("ResultType")


def run_and_report(
    job: Callable[[ConfigType, OnProgress], ResultType], config: ConfigType
) -> ResultType:
    with ResultFiles(config) as files:
        try:
            with engine_screen(config.verbose) as screen:
                return job(config, files.saving(screen.show))
        finally:
            if files.result is not None:
                print_report(report_of(files.result), screen.notices)


def print_report(report: Report, already_shown: Collection[Progress] = ()) -> None:
    if report.table.rows:
        print_table(report.table)
    warnings = [text for text in report.warnings if warning_notice(text) not in already_shown]
    print_lines([*(f"* {warning}" for warning in warnings), *report.notes])
