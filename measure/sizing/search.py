"""Asks the simulation whether a pool holds, how few replicas do, and where it is hardest."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from kvfill.measure.inputs.arrivals import Arrivals, awaited_turns, multiplied
from kvfill.measure.inputs.prefixes import Prefixes
from kvfill.measure.inputs.sessions import NO_TURN
from kvfill.measure.inputs.trace_table import Floats, Ints
from kvfill.measure.sizing.config import MOST_REPLICAS
from kvfill.measure.sizing.prefills import Prefills, prefills_of
from kvfill.measure.sizing.replica import ReplicaModel
from kvfill.measure.sizing.result import Failure, Limit, Router
from kvfill.measure.sizing.simulation import Simulated, Stretch, simulate
from kvfill.measure.sizing.slo import SLO, TICKS, Tallies, mean_of

# Windows that are this near to the worst are as bad, and the one with the most tokens is taken.
TIE = 0.01
PATIENCE, SCANNED = 6, 32


class Share(NamedTuple):
    """What one replica gets until the end of a window."""

    arrivals: Arrivals  # at the times that the simulation gave them
    ranks: Ints  # the data-parallel one of each, where it prefills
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

    @property
    def targets(self) -> list[Limit]:
        decoding: list[Limit] = ["time"] if self.slo.decodes else []
        return [*decoding, "first_token"] if self.slo.first_token else decoding

    @property
    def limits(self) -> list[Limit]:
        """A prefill pool's cache and slots show only in its first tokens."""
        return [*self.targets, "cache", "slots"] if self.slo.decodes else self.targets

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
        highest = max(least, min(most, self.most_replicas))
        found = first_passing(self.holds, guess, least, highest)
        if found is None and self.model.prefill and len(self.prefixes):
            # More replicas spread a prefix thinner, so a pool may hold where a larger one does not.
            counts = np.unique(np.geomspace(least, highest, SCANNED).round()).astype(int).tolist()
            found = next(filter(self.holds, counts), None)
            found = found and first_passing(self.holds, found, least, found)
        if found is None:
            return None
        fewer = found - 2
        while fewer >= max(least, found - 2 - min(found // 10, PATIENCE)):
            found, fewer = fewer if self.holds(fewer) else found, fewer - 1
        return found

    def busiest_parts(self, replicas: int) -> "Simulator":
        """Only those that are the worst for some limit."""
        worst = {self._worst(replicas, limit)[0] for limit in self.limits}
        return replace(self, parts=[self.parts[at] for at in sorted(worst)])

    def limit_met(self, replicas: int) -> Limit:
        """By a pool that does not hold."""
        windows = self.windows(replicas)
        missed = self.slo.missed(windows)
        first = int(np.any(list(missed.values()), axis=0).argmax())
        failures: list[Failure] = [name for name in missed if missed[name][first]]
        if "target" in failures:
            return "time"
        if not self.slo.decodes or failures == ["first_token"]:
            return "first_token"
        near = windows[first : first + TICKS]
        limits = self.model.limits
        is_out_of_slots = near["peak_requests"].max() > limits.slots or "refusal" in failures
        return "slots" if is_out_of_slots and "preemption" not in failures else "cache"

    def nearest_target(self, replicas: int) -> Limit:
        windows, slo = self.windows(replicas), self.slo
        seconds = {"time": slo.seconds, "first_token": slo.first_token or 0}
        return max(self.targets, key=lambda its: self.strain(windows, its).max() / seconds[its])

    def strain(self, windows: Tallies, limit: Limit) -> Floats:
        if limit == "first_token":
            return self.slo.first_statistic(windows)
        if limit == "time":
            return self.slo.statistic(windows)
        strain: Floats = windows["peak_cache" if limit == "cache" else "peak_requests"]
        return strain

    def worst_start(self, replicas: int, limit: Limit) -> float:
        return float(self._worst(replicas, limit)[1]["start"][0])

    def hardest(self, replicas: int, limit: Limit) -> Share:
        """The replica that comes nearest to this limit, in the window where the pool does."""
        return cast(Share, self.next_hardest(replicas, limit, 0))

    def next_hardest(self, replicas: int, limit: Limit, skipped: int) -> Share | None:
        """After the hardest come the next windows, and then the next replica in each."""
        ranked = self._ranked(replicas, limit, skipped + 1)
        place, (at, window) = skipped // len(ranked), ranked[skipped % len(ranked)]
        start, arrivals = float(window["start"][0]), self.parts[at].arrivals
        stretch = Stretch(arrivals, start, start + self.slo.window)
        simulated = self._simulate(stretch, replicas, float(mean_of(window)[0]))
        progress, states = simulated.progress, simulated.replicas
        strain = self._strain_of_each(simulated, arrivals, limit, start)
        if skipped and place >= np.count_nonzero(strain):
            return None
        # Where none is strained, one that has a request at all.
        is_used = np.isin(np.arange(replicas), progress["replica"])
        order = np.lexsort((is_used, states["excess"], strain))
        rows = np.flatnonzero(progress["replica"] == order[~place])
        rows = rows[np.argsort(progress["arrived"][rows], kind="stable")]
        share, places = arrivals[rows], np.full(len(arrivals) + 1, NO_TURN)
        share["time"], places[rows] = progress["arrived"][rows], np.arange(len(rows))
        awaited = places[awaited_turns(arrivals)[rows]]
        return Share(share, progress["rank"][rows], awaited, start, window)

    def _strain_of_each(
        self, simulated: Simulated, arrivals: Arrivals, limit: Limit, start: float
    ) -> Floats:
        """Of each replica. A target for each request is missed by the few that take longest."""
        progress, states = simulated.progress, simulated.replicas
        if limit == "first_token":
            rows = np.flatnonzero(progress["tick"] > 0)
            seconds = simulated.first_token_s[rows]
        elif limit == "time" and self.slo.of_requests:
            tokens = arrivals["output_len"] - bool(self.model.prefill)
            has_ended = (progress["ended"] >= start) & (progress["ended"] < np.inf)
            rows = np.flatnonzero(has_ended & (progress["began"] < np.inf) & (tokens > 0))
            seconds = (progress["ended"][rows] - progress["began"][rows]) / tokens[rows]
            seconds = (seconds - seconds.sum() / max(1, len(rows))).clip(0)
        else:
            field = {"time": "excess", "cache": "peak_cache", "slots": "peak_requests"}[limit]
            return np.asarray(states[field])
        return np.bincount(progress["replica"][rows], seconds**2, len(states)).astype(float)

    def prefills(self, replicas: int) -> Prefills:
        """Of replicas that prefill."""
        if replicas not in self._prefills:
            untils = [*(part.start for part in self.parts[1:]), math.inf]
            simulated = (self._simulate(part, replicas, 0.0) for part in self.parts)
            parts = zip(self.parts, untils, simulated, strict=True)
            self._prefills[replicas] = prefills_of(parts, self.prefixes, self.model, self.slo)
        return self._prefills[replicas]

    def _worst(self, replicas: int, limit: Limit) -> tuple[int, Tallies]:
        return self._ranked(replicas, limit, 1)[0]

    def _ranked(self, replicas: int, limit: Limit, count: int) -> list[tuple[int, Tallies]]:
        """The worst windows that do not overlap, each after its part.

        Of a pool that fails, it is one where the failing begins. Later on, its replicas would
        begin a trial with a queue of any length.
        """
        each = [self._windows_of(at, replicas) for at in range(len(self.parts))]
        parts = np.repeat(np.arange(len(each)), list(map(len, each)))
        windows = np.concatenate(each)
        strain = self.strain(windows, limit).copy()
        fails = np.any(list(self.slo.missed(windows).values()), axis=0)
        if fails.any():
            strain[~fails] = strain[fails.argmax() + TICKS :] = -1
        load = windows["own_first_total_s" if limit == "first_token" else "tokens"]
        ranked: list[tuple[int, Tallies]] = []
        while not ranked or (len(ranked) < count and strain.max() > 0):
            row = int(np.where(strain >= (1 - TIE) * strain.max(), load, -1).argmax())
            ranked.append((int(parts[row]), windows[row : row + 1]))
            strain[abs(windows["start"] - windows["start"][row]) < 0.99 * self.slo.window] = -1
        return ranked

    @functools.cached_property
    def _prefills(self) -> dict[int, Prefills]:
        return {}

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
