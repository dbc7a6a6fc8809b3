"""What a job measures: a server that is running, or an engine or a server that it starts."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from kvfill.measure.backend import Backend
from kvfill.measure.fills.fill import Fill
from kvfill.measure.inputs.contents import Prompt
from kvfill.measure.results.models import Provenance


class Opened(NamedTuple):
    backend: Backend
    fill: Fill
    provenance: Provenance


class Deployment(Protocol):
    """Making one checks all that can be checked before anything is started."""

    def tokenize(self, entries: Sequence[Prompt]) -> Iterator[list[int]]: ...

    def open(self, largest_batch: int) -> AbstractContextManager[Opened]:
        """`largest_batch` is the most requests that are expected to decode at once."""
