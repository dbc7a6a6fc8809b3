"""Runs a measurement, and shows what it finished, however it ends."""

from collections.abc import Callable, Collection
from typing import TypeVar

from kvfill.cli.console import Screen, print_lines, print_table
from kvfill.measure.commands import report_of
from kvfill.measure.config import SavedConfig
from kvfill.measure.progress import OnProgress
from kvfill.measure.results.layout import Report
from kvfill.measure.sweep.ranking import Ranking

ConfigType = TypeVar("ConfigType", bound=SavedConfig)
ResultType = TypeVar("ResultType")


def run_and_report(
    call: Callable[[ConfigType, OnProgress], ResultType], config: ConfigType
) -> ResultType:
    screen = Screen()
    try:
        with screen:
            return call(config, screen.show)
    finally:
        if screen.result is not None:
            print_report(report_of(screen.result), screen.warnings)


def print_report(report: Report, already_shown: Collection[str] = ()) -> None:
    if report.table.rows:
        print_table(report.table)
    warnings = [text for text in report.warnings if text not in already_shown]
    print_lines([*(f"* {warning}" for warning in warnings), *report.notes])


def print_ranking(ranking: Ranking) -> None:
    if ranking.table.rows:
        print_table(ranking.table)
    print_lines([*ranking.notes, *ranking.headlines])
    for name, line in ranking.serve_lines.items():
        print_lines([f"To serve {name}:", line])
