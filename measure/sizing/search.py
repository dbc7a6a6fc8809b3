"""Asks the simulation whether a pool holds, how few replicas do, and where it is hardest."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvfill.measure.inputs.arrivals import NO_TURN, Arrivals, awaited_turns, multiplied
from kvfill.measure.inputs.prefixes import Prefixes
from kvfill.measure.inputs.trace_table import Floats, Ints
from kvfill.measure.sizing.config import MOST_REPLICAS
from kvfill.measure.sizing.replica import ReplicaModel
from kvfill.measure.sizing.result import Failure, Limit, Router
from kvfill.measure.sizing.simulation import TICKS, Simulated, Stretch, simulate
from kvfill.measure.sizing.slo import SLO, Tallies, mean_of

LIMITS: tuple[Limit, ...] = ("time", "cache", "slots")
# Windows that are this near to the worst are as bad, and the one with the most tokens is taken.
TIE = 0.01
PATIENCE = 6


class Share(NamedTuple):
    """What one replica gets until the end of a window."""

    arrivals: Arrivals  # at the times that the simulation gave them
    awaited: Ints  # the turn that each waits for, if this replica gets that one too
    start: float
    pool: Tallies  # of that one window, over all replicas


@dataclass(frozen=True)
class Simulator:
    """One question, for any number of replicas. `replace` makes another."""

    parts: Sequence[Stretch]
    prefixes: Prefixes
    model: ReplicaModel
    slo: SLO
    router: Router
    most: int  # requests in flight at once. With that many replicas, each could have its own.

    def multiplied(self, multiple: float) -> "Simulator":
        parts = [part._replace(arrivals=multiplied(part.arrivals, multiple)) for part in self.parts]
        return replace(self, parts=parts, most=math.ceil(self.most * multiple))

    @property
    def most_replicas(self) -> int:
        """No more would help. A router that is blind to load needs room for chance."""
        return min(MOST_REPLICAS, self.most * (2 if self.router == "least-loaded" else 64))

    def windows(self, replicas: int) -> Tallies:
        return np.concatenate([self._windows_of(at, replicas) for at in range(len(self.parts))])

    def holds(self, replicas: int) -> bool:
        for at in self._suspects:
            if self.slo.failures(self._windows_of(at, replicas)):
                self._suspects.remove(at)
                self._suspects.insert(0, at)
                return False
        return True

    def fewest(self, guess: int, least: int = 1, most: int = MOST_REPLICAS) -> int | None:
        """Chance decides which requests meet, so a few below one that fails are tried too."""
        found = first_passing(self.holds, guess, least, max(least, min(most, self.most_replicas)))
        if found is None:
            return None
        fewer = found - 2
        while fewer >= max(least, found - 2 - min(found // 10, PATIENCE)):
            found, fewer = fewer if self.holds(fewer) else found, fewer - 1
        return found

    def busiest_parts(self, replicas: int) -> "Simulator":
        """Only those that are the worst for some limit."""
        worst = {self._worst(replicas, limit)[0] for limit in LIMITS}
        return replace(self, parts=[self.parts[at] for at in sorted(worst)])

    def limit_met(self, replicas: int) -> Limit:
        """By a pool that does not hold."""
        windows = self.windows(replicas)
        missed = self.slo.missed(windows)
        first = int(np.any(list(missed.values()), axis=0).argmax())
        failures: list[Failure] = [name for name in missed if missed[name][first]]
        if "target" in failures:
            return "time"
        near = windows[first : first + TICKS]
        limits = self.model.limits
        is_out_of_slots = near["peak_requests"].max() > limits.slots or "refusal" in failures
        return "slots" if is_out_of_slots and "preemption" not in failures else "cache"

    def strain(self, windows: Tallies, limit: Limit) -> Floats:
        if limit == "time":
            return self.slo.statistic(windows)
        strain: Floats = windows["peak_cache" if limit == "cache" else "peak_requests"]
        return strain

    def worst_start(self, replicas: int, limit: Limit) -> float:
        return float(self._worst(replicas, limit)[1]["start"][0])

    def hardest(self, replicas: int, limit: Limit) -> Share:
        """The replica that comes nearest to this limit, in the window where the pool does."""
        at, window = self._worst(replicas, limit)
        start, arrivals = float(window["start"][0]), self.parts[at].arrivals
        stretch = Stretch(arrivals, start, start + self.slo.window)
        simulated = self._simulate(stretch, replicas, float(mean_of(window)[0]))
        field = {"time": "excess", "cache": "peak_cache", "slots": "peak_requests"}[limit]
        progress, states = simulated.progress, simulated.replicas
        hardest = np.lexsort((states["excess"], states[field]))[-1]
        rows = np.flatnonzero(progress["replica"] == hardest)
        rows = rows[np.argsort(progress["arrived"][rows], kind="stable")]
        share, places = arrivals[rows], np.full(len(arrivals) + 1, NO_TURN)
        share["time"], places[rows] = progress["arrived"][rows], np.arange(len(rows))
        return Share(share, places[awaited_turns(arrivals)[rows]], start, window)

    def _worst(self, replicas: int, limit: Limit) -> tuple[int, Tallies]:
        """The part and the window. Of a pool that fails, it is one where the failing begins.

        Later on, its replicas would begin a trial with a queue of any length.
        """
        each = [self._windows_of(at, replicas) for at in range(len(self.parts))]
        parts = np.repeat(np.arange(len(each)), list(map(len, each)))
        windows = np.concatenate(each)
        strain = self.strain(windows, limit).copy()
        fails = np.any(list(self.slo.missed(windows).values()), axis=0)
        if fails.any():
            strain[~fails] = strain[fails.argmax() + TICKS :] = -1
        row = int(np.where(strain >= (1 - TIE) * strain.max(), windows["tokens"], -1).argmax())
        return int(parts[row]), windows[row : row + 1]

    @functools.cached_property
    def _suspects(self) -> list[int]:
        """The parts, with the one that failed last first."""
        return list(range(len(self.parts)))

    @functools.cached_property
    def _windows_of(self) -> Callable[[int, int], Tallies]:
        @functools.lru_cache(maxsize=4 * len(self.parts) + 16)
        def windows_of(at: int, replicas: int) -> Tallies:
            return simulate(parts[at], prefixes, model, slo, replicas, router).windows

        # Not through `self`, so that no cycle keeps a simulator's parts in memory.
        parts, prefixes = self.parts, self.prefixes
        model, slo, router = self.model, self.slo, self.router
        return windows_of

    def _simulate(self, stretch: Stretch, replicas: int, usual_pace: float) -> Simulated:
        question = self.prefixes, self.model, self.slo, replicas, self.router
        return simulate(stretch, *question, usual_pace=usual_pace)


def first_passing(passes: Callable[[int], bool], guess: int, least: int, most: int) -> int | None:
    """It takes ever longer strides from the guess, and then bisects."""
    bad, good, stride = least - 1, most + 1, 1
    tried = min(max(guess, least), most)
    while good - bad > 1:
        bad, good = (bad, tried) if passes(tried) else (tried, good)
        if good > most:
            tried = min(bad + stride, most)
        elif bad < least:
            tried = max(good - stride, least)
        else:
            tried = (bad + good) // 2
        stride *= 2
    return good if good <= most else None
