"""Tables and progress."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Self, TypeVar

from rich import progress as bars
from rich.console import Console
from rich.measure import measure_renderables
from rich.table import Table as RichTable
from rich.text import Text

from kvfill.measure import Progress, Ranking
from kvfill.measure.for_cli import Measured, Report, Table, report_of
from kvfill.text import one_line

# A file or a pipe has no width to keep to.
UNLIMITED_WIDTH = 1000
# On a terminal narrower than this, columns are closer and headings are stacked.
ROOMY_WIDTH = 110
Value = TypeVar("Value")


def print_table(table: Table) -> None:
    console = Console(width=None if Console().file.isatty() else UNLIMITED_WIDTH)
    is_narrow = console.width < ROOMY_WIDTH
    shown = RichTable(box=None, pad_edge=False, padding=(0, 1 if is_narrow else 2, 0, 0))
    rows = [[Text(one_line(cell)) for cell in row] for row in table.rows]
    for index, heading in enumerate(map(one_line, table.headings)):
        header = Text(heading.replace(" ", "\n") if is_narrow else heading)
        sizes = measure_renderables(console, console.options, [header, *(r[index] for r in rows)])
        # Cells wrap only between words: a number that is cut would read as another.
        shown.add_column(
            header,
            justify="left" if index < table.text_columns else "right",
            min_width=sizes.minimum,
            no_wrap=sizes.minimum == sizes.maximum,
        )
    for row in rows:
        shown.add_row(*row)
    console.print(shown, crop=False)


def print_lines(lines: Sequence[str]) -> None:
    for line in lines:
        print(one_line(line), flush=True)  # A result file may follow on the same stream.


class Screen:
    """Where a command speaks while an engine runs."""

    def __init__(self) -> None:
        self.warnings: set[str] = set()  # those that were shown
        self.result: Measured | None = None  # the latest
        self.ranking: Ranking | None = None
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            console=self._console,
            auto_refresh=False,  # A thread that redraws would take time from the timed steps.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("")

    def show(self, progress: Progress) -> None:
        message = one_line(progress.message)
        self.result = progress.result or self.result
        if progress.ranking:  # It comes between engines, with nothing to show.
            self.ranking = progress.ranking
            return
        if progress.caveat:
            if progress.caveat.message in self.warnings:  # Each start of an engine says it again.
                return
            self.warnings.add(progress.caveat.message)
        if progress.total is None:
            self._console.print(message, soft_wrap=True)
            return
        if progress.result and not self._console.is_terminal:  # A log gets no live bar.
            self._console.print(message, soft_wrap=True)
        self._bar.update(
            self._task, description=message, completed=progress.done, total=progress.total
        )
        self._bar.start()
        self._bar.refresh()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def print_report(report: Report, already_shown: Collection[str] = ()) -> None:
    if report.table.rows:
        print_table(report.table)
    warnings = [text for text in report.warnings if text not in already_shown]
    print_lines([*(f"* {warning}" for warning in warnings), *report.notes])


def print_ranking(ranking: Ranking) -> None:
    if ranking.table.rows:
        print_table(ranking.table)
    print_lines([*ranking.notes, *ranking.headlines])
    for lead, line in ranking.serving:
        print_lines([lead])
        print(line, flush=True)  # It is quoted, and its spaces count.


def run_and_report(
    call: Callable[[Any, Callable[[Progress], None]], Value], config: object
) -> Value:
    """Shows what was finished, however it ends."""
    screen = Screen()
    try:
        with screen:
            return call(config, screen.show)
    finally:
        if screen.result is not None:
            print_report(report_of(screen.result), screen.warnings)
