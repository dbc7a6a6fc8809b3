"""How a measurement tells its caller what is happening."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from kvfill.measure.results.models import BenchResult, CompareResult


@dataclass(frozen=True)
class Progress:
    """A notice, or with `total`, how far a task is. It is never sent while a step is timed."""

    message: str
    done: int = 0
    total: int | None = None
    # Everything measured so far, whenever that has grown.
    result: BenchResult | CompareResult | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.message if self.total is None else f"[{self.done}/{self.total}] {self.message}"


OnProgress: TypeAlias = Callable[[Progress], object]


def ignore(progress: Progress) -> None:
    """For a caller that does not listen."""


def warning_notice(warning: str) -> Progress:
    return Progress(f"Warning: {warning}")
