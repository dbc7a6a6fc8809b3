"""How a measurement tells its caller what is happening."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from kvfill.log import WarningCollector
from kvfill.measure.caveats import Caveat
from kvfill.measure.fills.caveats import FillKind
from kvfill.measure.sizing.result import Measured


@dataclass(frozen=True)
class Progress:
    """A notice, or with `total`, how far a task is. It is never sent while a step is timed."""

    message: str
    done: int = 0
    total: int | None = None
    # Everything measured so far, whenever that has grown.
    result: Measured | None = field(default=None, repr=False)
    caveat: Caveat | None = field(default=None, repr=False)  # the one that a notice is of

    def __str__(self) -> str:
        return self.message if self.total is None else f"[{self.done}/{self.total}] {self.message}"


OnProgress: TypeAlias = Callable[[Progress], object]


def ignore(progress: Progress) -> None:
    """For a caller that does not listen."""


class Announcer:
    """Turns logged warnings into caveats, and sends each as a notice when it is first seen."""

    def __init__(self, ours: WarningCollector, on_progress: OnProgress) -> None:
        self._ours, self._on_progress = ours, on_progress
        self._found: dict[str, Caveat] = {}

    def caveats(self, of_other_processes: Iterable[str] = ()) -> list[Caveat]:
        for message in [*self._ours.messages, *of_other_processes]:
            if message not in self._found:
                kind = self._ours.kinds.get(message, FillKind.CONNECTOR.kind)
                caveat = self._found[message] = Caveat(kind=kind, message=message)
                self._on_progress(Progress(f"Warning: {message}", caveat=caveat))
        return list(self._found.values())
