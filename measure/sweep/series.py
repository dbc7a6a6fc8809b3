"""Groups the points of sweeps, for pages and exports."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from kvfill.measure.results.models import BenchResult, Point
from kvfill.measure.sweep.target import tokens_per_s

# Each by the name of its configuration.
Sweeps: TypeAlias = Mapping[str, BenchResult]


class Series(NamedTuple):
    """One context, or one mix of them."""

    context: int
    mix: str

    def __str__(self) -> str:
        return (
            f"mix {self.mix} (mean {self.context:,})" if self.mix else f"context {self.context:,}"
        )

    @property
    def in_words(self) -> str:
        """To open a sentence with."""
        if self.mix:
            return f"With contexts of {self.context:,} tokens on average (the mix {self.mix})"
        return f"With contexts of {self.context:,} tokens"


def by_series(sweeps: Sweeps) -> dict[Series, dict[str, list[Point]]]:
    """Each configuration's points there, in the order of their batches."""
    found: dict[Series, dict[str, list[Point]]] = defaultdict(dict)
    for name, result in sweeps.items():
        for point in sorted(result.points, key=lambda point: point.batch):
            found[Series(point.context, point.mix or "")].setdefault(name, []).append(point)
    return dict(sorted(found.items()))


def for_each_device(point: Point, result: BenchResult) -> float | None:
    """Tokens/s. An older file has no such field, though it may have the number of devices."""
    devices = result.provenance.devices
    return tokens_per_s(point) / devices if devices else None
