"""How a measurement tells its caller what is happening."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from kvfill.measure.caveats import Caveat
from kvfill.measure.results.models import Measured
from kvfill.measure.results.ranking import Ranking
from kvfill.measure.results.saving import ResultFiles


@dataclass(frozen=True)
class Progress:
    """A notice, or with `total`, how far a task is. It is never sent while a step is timed."""

    message: str
    done: int = 0
    total: int | None = None
    # Everything measured so far, whenever that has grown.
    result: Measured | None = field(default=None, repr=False)
    caveat: Caveat | None = field(default=None, repr=False)  # the one that a notice is of
    ranking: Ranking | None = field(default=None, repr=False)  # so far, of several configurations

    def __str__(self) -> str:
        return self.message if self.total is None else f"[{self.done}/{self.total}] {self.message}"


OnProgress: TypeAlias = Callable[[Progress], object]


def ignore(progress: Progress) -> None:
    """For a caller that does not listen."""


def saving(files: ResultFiles, on_progress: OnProgress) -> OnProgress:
    """A callback that saves each result before it passes the progress on."""

    def save_and_pass_on(progress: Progress) -> None:
        if progress.result is not None:
            files.save(progress.result)
        on_progress(progress)

    return save_and_pass_on
