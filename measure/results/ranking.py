"""The one ranking: results share a place unless one is measurably ahead."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from kvfill.measure.results.layout import Table
from kvfill.measure.results.models import Measured, Target
from kvfill.measure.results.serve_line import serve_line

# Figures that are nearer than this are a tie, however narrow their intervals.
TIE = 0.005
Item = TypeVar("Item")


class Candidate(NamedTuple, Generic[Item]):
    name: str
    score: float  # Higher is better.
    # How far noise could move it down and up, as logarithms.
    down: float
    up: float
    item: Item  # what the score is of
    place: str = ""

    def beats(self, other: "Candidate[Item]") -> bool:
        return math.log(self.score / other.score) > max(TIE, math.hypot(self.down, other.up))


@dataclass(frozen=True)
class Ranking:
    """Several configurations, each by its name."""

    results: Mapping[str, Measured]
    winners: Sequence[str] = ()  # for `bench`, one at each context
    failures: Mapping[str, str] = field(default_factory=dict)  # why each other has no result
    table: Table = field(default=Table((), ()), repr=False)
    headlines: Sequence[str] = ()
    notes: Sequence[str] = ()
    target: Target | None = None

    @property
    def serve_lines(self) -> dict[str, str]:
        """Of the winners whose whole command line is known, as that of a `--url` is not."""
        known = {name: self.results[name].provenance.serve_args for name in self.winners}
        return {name: serve_line(words) for name, words in known.items() if words}

    @property
    def serving(self) -> list[tuple[str, str]]:
        """Each of those lines, after the sentence that leads to it."""
        notes = {name: self.results[name].provenance.serve_note for name in self.winners}
        return [
            (f"To serve {name} ({notes[name]}):" if notes[name] else f"To serve {name}:", line)
            for name, line in self.serve_lines.items()
        ]

    @property
    def left_out(self) -> list[str]:
        return [
            f"{name} is left out, because it failed: {why}" for name, why in self.failures.items()
        ]

    @property
    def warnings(self) -> list[str]:
        """Each once, after the configurations that have it."""
        names: dict[str, list[str]] = {}
        for name, result in self.results.items():
            cut_short = ["The measurement is not complete."] if result.complete is False else []
            for warning in dict.fromkeys([*cut_short, *result.warnings]):
                names.setdefault(warning, []).append(name)
        return [
            warning if len(having) == len(self.results) else f"{', '.join(having)}: {warning}"
            for warning, having in names.items()
        ]


def placed(candidates: Iterable[Candidate[Item]]) -> list[Candidate[Item]]:
    """Best first. One shares the place of the best that it is not measurably behind."""
    ranked = sorted(candidates, key=lambda candidate: -candidate.score)
    places: list[int] = []
    for index, candidate in enumerate(ranked):
        is_tied = places and not ranked[places[-1]].beats(candidate)
        places.append(places[-1] if is_tied else index)
    return [
        candidate._replace(place=f"{place + 1}{' (tie)' if places.count(place) > 1 else ''}")
        for candidate, place in zip(ranked, places, strict=True)
    ]


def tied_for_first(ranked: Iterable[Candidate[Item]]) -> list[str]:
    return [candidate.name for candidate in ranked if candidate.place == "1 (tie)"]
