"""Tables, progress, and keeping the engine's output off the screen."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, NamedTuple

from rich import progress
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

from kvfill.log import PREFIX
from kvfill.text import one_line

# A file or a pipe has no width to keep to.
UNLIMITED_WIDTH = 1000
# What the commands set up on purpose, or say in their own words.
EXPECTED_WARNINGS = ("OUTPUTS ARE NOT MEANINGFUL", "prefix caching is on", "a request runs a real")


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def print_table(table: Table, text_columns: int = 1) -> None:
    """The first `text_columns` are aligned left, and the rest right."""
    console = Console(width=None if sys.stdout.isatty() else UNLIMITED_WIDTH)
    rows = [[one_line(cell) for cell in row] for row in (table.headings, *table.rows)]
    columns = list(zip(*rows, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    gap = 2
    # To fit, wrap the widest columns between words, and then close the gaps. No word is cut.
    words = [max(map(cell_len, " ".join(column).split(" "))) for column in columns]
    while sum(widths) + gap * (len(widths) - 1) > console.width and gap > 1:
        if loose := [index for index, width in enumerate(widths) if width > words[index]]:
            widths[max(loose, key=widths.__getitem__)] -= 1
        else:
            gap = 1
    console.width = sum(widths) + gap * (len(widths) - 1)
    shown = RichTable(box=None, pad_edge=False, padding=(0, gap, 0, 0))
    for index, (heading, width) in enumerate(zip(rows[0], widths, strict=True)):
        justify: JustifyMethod = "left" if index < text_columns else "right"
        shown.add_column(Text(heading), justify=justify, width=width)
    for row in rows[1:]:
        shown.add_row(*map(Text, row))
    console.print(shown)


def print_lines(lines: Sequence[str]) -> None:
    for line in lines:
        print(one_line(line))


def figure(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def size_text(num_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if num_bytes < 1024:
            return f"{num_bytes:.4g} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:.4g} TiB"


class Screen:
    """Where a command speaks while an engine runs."""

    def __init__(self, file: IO[str], engine_log: IO[bytes] | None) -> None:
        self._console = Console(file=file, markup=False, highlight=False, emoji=False)
        self._engine_log = engine_log
        self._relayed: set[str] = set()

    def say(self, message: str) -> None:
        self._console.print(one_line(message), soft_wrap=True)

    @contextmanager
    def progress(self, task: str, total: int | None) -> Iterator["ProgressBar"]:
        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=self._console,
            auto_refresh=False,  # A thread that redraws would take time from the timed steps.
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bars:
            yield ProgressBar(bars, bars.add_task(task, total=total))

    def relay_warnings(self) -> None:
        """Show kvfill's own warnings from the log that is otherwise hidden."""
        for warning in re.findall(rf"WARNING .*?\] {PREFIX}(.*)", self._logged()):
            if warning not in self._relayed and not warning.startswith(EXPECTED_WARNINGS):
                self._relayed.add(warning)
                self.say(f"Warning: {warning}")

    def first_logged_error(self) -> str | None:
        """A worker's error is only in the log; the engine reports no more than that it died."""
        match = re.search(r"ERROR .*?\] (?:[\w.]+\.)?\w+Error: (.+)", self._logged())
        return match[1] if match else None

    def _logged(self) -> str:
        if self._engine_log is None:
            return ""
        descriptor = self._engine_log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


class ProgressBar(NamedTuple):
    bars: progress.Progress
    task: progress.TaskID

    def show(self, description: str) -> None:
        self.bars.update(self.task, description=one_line(description), refresh=True)

    def advance(self) -> None:
        self.bars.update(self.task, advance=1, refresh=True)


@contextmanager
def engine_screen(verbose: bool) -> Iterator[Screen]:
    """Enter this before vLLM is imported."""
    if verbose:
        yield Screen(sys.stderr, None)
        return
    os.environ["VLLM_LOGGING_LEVEL"] = "WARNING"
    # By descriptor, since native libraries and worker processes write there too.
    streams = sys.stdout, sys.stderr
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with (
        tempfile.TemporaryFile("a+b") as log,
        open(saved[2], "w", errors="backslashreplace", closefd=False) as terminal,
    ):
        screen = Screen(terminal, log)
        _redirect(streams, dict.fromkeys(saved, log.fileno()))
        try:
            yield screen
        finally:
            _redirect(streams, saved)
            sys.stdout, sys.stderr = streams  # vLLM puts a prefix on each of their lines.
            screen.relay_warnings()


def _redirect(streams: Sequence[IO[str]], descriptors: dict[int, int]) -> None:
    for stream in streams:
        stream.flush()
    for descriptor, destination in descriptors.items():
        os.dup2(destination, descriptor)
