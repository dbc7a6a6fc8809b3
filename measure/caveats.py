"""What a reader must know before trusting a number. Each folder has its own kinds."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from kvfill.log import logger


class Caveat(BaseModel):
    """Its `kind` is for programs and stays the same. Its `message` is for people, and may not."""

    model_config = ConfigDict(frozen=True)

    kind: str
    message: str


class Kind(Enum):
    """A member's name is the kind, and its value the words, with a field for each figure.

    Words that begin in lower case are of one point, and follow "At context 1024, batch 8, ".
    """

    @property
    def kind(self) -> str:
        return self.name.lower()

    def __call__(self, **figures: object) -> Caveat:
        return Caveat(kind=self.kind, message=self.value.format(**figures))

    def warn(self, **figures: object) -> None:
        """For code that returns no result: the job's collector of warnings takes it to one."""
        logger.warning("%s", self(**figures).message, extra={"kind": self.kind})


def of_repeated_runs(runs: Sequence[Sequence[Caveat]]) -> Iterator[Caveat]:
    """Runs say the same with other figures, so each kind is taken from the run with most of it."""
    for kind in dict.fromkeys(caveat.kind for run in runs for caveat in run):
        yield from max(([each for each in run if each.kind == kind] for run in runs), key=len)


Place = TypeVar("Place")


def of_places(
    found: Sequence[tuple[Place, Caveat]], named: Callable[[Sequence[Place]], str], lead: str = "At"
) -> Iterator[Caveat]:
    """One caveat of each kind, in the words of the last point or trial that has it."""
    for kind in dict.fromkeys(caveat.kind for _, caveat in found):
        *others, (place, caveat) = [each for each in found if each[1].kind == kind]
        also = (
            f" Likewise {lead.lower()} {named([other for other, _ in others])}." if others else ""
        )
        yield Caveat(kind=kind, message=f"{lead} {named([place])}, {caveat.message}.{also}")
