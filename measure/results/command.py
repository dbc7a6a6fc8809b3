"""What a command tells the code that loads, shows, ranks and compares its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvfill.measure.results.difference import DiffResult
from kvfill.measure.results.layout import Page, Report
from kvfill.measure.results.models import Measured
from kvfill.measure.results.ranking import Ranking

ResultType = TypeVar("ResultType", bound=Measured)


@dataclass(frozen=True)
class Comparing(Generic[ResultType]):
    rank: Callable[[Mapping[str, ResultType], float | None], Ranking]  # under a target in ms
    diff: Callable[[ResultType, ResultType, float | None], DiffResult]  # with a limit in percent
    diff_report: Callable[[DiffResult], Report]
    over_starts: Callable[[Sequence[ResultType]], ResultType]
    # It raises if these answer different questions.
    require_alike: Callable[[Mapping[str, ResultType]], None] = lambda results: None


@dataclass(frozen=True)
class Command(Generic[ResultType]):
    name: str
    result_type: type[ResultType]
    key: str  # that only its files have
    report: Callable[[ResultType], Report]
    page: Callable[[Mapping[str, ResultType], Ranking], Page]
    comparing: Comparing[ResultType] | None = None
    # It gives the file of an earlier release what the rest of the code counts on.
    upgraded: Callable[[ResultType], ResultType] = lambda result: result
