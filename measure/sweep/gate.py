"""How each point's times changed, and whether that is over a limit, within it, or still open."""

import bisect
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from kvfill.measure.results.difference import PointChange
from kvfill.measure.results.intervals import (
    PASSING_RISK,
    RISK,
    START_NOISE,
    LogTimes,
    unpaired_change,
)
from kvfill.measure.sweep.result import BenchProvenance, Point

# Of each time's intervals together. Only a loss fails, which is half of each risk, so the three
# stay within one.
RISKS = {"change": RISK, "mean_change": RISK / 2, "percentile_change": RISK / 2}
MOST_ADVISED = 300  # repeats or starts
Times: TypeAlias = dict[str, tuple[LogTimes, LogTimes]]  # of A and B, by the field of their change


class Gate:
    """One point over the limit fails B, so those intervals hold together, by Bonferroni's rule.

    B passes only if every point does, so there each can be held to the limit by itself.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[Point, Point]],
        a: BenchProvenance,
        b: BenchProvenance,
        limit: float,
    ) -> None:
        self._limit, self._starts = limit, [a.starts or 1, b.starts or 1]
        self._times = [_times(before, after, a, b) for before, after in pairs]
        self._risks: dict[str, tuple[float, list[float]]] = {}
        for name, risk in RISKS.items():
            known = [times[name] for times in self._times if name in times]
            noise = [sum(each.variance for each in side) for side in zip(*known, strict=True)]
            self._risks[name] = risk / max(1, len(known)), noise
        self.changes = [
            PointChange(
                context=before.context,
                mix=before.mix,
                batch=before.batch,
                before_ms=before.tpot_ms,
                after_ms=after.tpot_ms,
                **self._judged(times),
            )
            for (before, after), times in zip(pairs, self._times, strict=True)
        ]

    @property
    def open_points(self) -> list[PointChange]:
        return [
            each for each in self.changes if not self._is_settled(each.over_limit, each.at_most)
        ]

    def advice(self) -> str:
        """What would settle the open points, if their changes and their noise stayed the same."""
        if not all(self._times):
            return "One repeat has no interval: measure both without --repeats"
        flag = "--starts" if min(self._starts) > 1 else "--repeats"
        unsettled = [
            times
            for times, each in zip(self._times, self.changes, strict=True)
            if not self._is_settled(False, each.at_most)
        ]
        least = 1 + min(side.size for times in unsettled for side in times["change"])
        counts = np.unique(np.geomspace(least, max(least, MOST_ADVISED), 32).round()).astype(int)
        first = bisect.bisect_left(counts.tolist(), True, key=partial(self._settles, unsettled))
        if first < len(counts):
            return f"About {flag} {counts[first]} on both sides would settle it"
        if min(self._starts) == 1:
            return "No number of repeats would settle it, as starts differ too: use --starts 3"
        return "The change lies so near the limit that no number of starts would settle it"

    def _settles(self, unsettled: Sequence[Times], size: int) -> bool:
        def grown(side: LogTimes) -> LogTimes:
            return side._replace(size=max(size, side.size), mean=math.log(side.estimate))

        judged = [
            self._judged({name: (grown(a), grown(b)) for name, (a, b) in times.items()})
            for times in unsettled
        ]
        is_over = any(each["over_limit"] for each in judged)
        return is_over or all(self._is_settled(False, each["at_most"]) for each in judged)

    def _is_settled(self, is_over: bool, at_most: float | None) -> bool:
        return is_over or (at_most is not None and at_most <= self._limit)

    def _judged(self, times: Times) -> dict[str, Any]:
        changes = {name: unpaired_change(*pair, *self._risks[name]) for name, pair in times.items()}
        bounds = [unpaired_change(*pair, 2 * PASSING_RISK).high for pair in times.values()]
        return {
            "change": None,
            **changes,
            "at_most": max(bounds, default=None),
            "over_limit": any(c.measurable and c.estimate > self._limit for c in changes.values()),
        }


def _times(before: Point, after: Point, a: BenchProvenance, b: BenchProvenance) -> Times:
    of_a, of_b = _times_of(before, a), _times_of(after, b)
    # One measurement in two files has no noise against itself.
    if a.date == b.date and of_a == of_b:
        of_a = of_b = {
            name: each._replace(variance=0, start_noise=0) for name, each in of_a.items()
        }
    if a.percentile != b.percentile:
        of_a.pop("percentile_change", None)
    return {name: (of_a[name], of_b[name]) for name in of_a if name in of_b}


def _times_of(point: Point, provenance: BenchProvenance) -> dict[str, LogTimes]:
    has_starts = (provenance.starts or 1) > 1
    measured = {
        "change": (point.tpot_ms, point.repeat_tpot_ms),
        "mean_change": (point.mean_ms, point.repeat_tpot_ms_mean),
        "percentile_change": (point.percentile_ms, point.repeat_percentile_ms),
    }
    found = {}
    for name, (estimate, repeats) in measured.items():
        logs = np.log(repeats)
        if estimate and len(logs) > 1:
            noise = 0.0 if has_starts else START_NOISE
            found[name] = LogTimes(
                estimate, float(logs.mean()), float(logs.var(ddof=1)), len(logs), noise
            )
        elif estimate and has_starts:  # A search passed through this batch in only one start.
            found[name] = LogTimes(estimate, math.log(estimate), 0.0, 1, START_NOISE)
    return found
