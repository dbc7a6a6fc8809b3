"""What a pool's simulation shows of its prompts: their prefix hits, and those that are too slow."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kvfill.measure.inputs.prefixes import Prefixes
from kvfill.measure.inputs.sharing import sharing_among
from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.sizing.replica import ReplicaModel
from kvfill.measure.sizing.result import SlowPrompts
from kvfill.measure.sizing.simulation import Simulated, Stretch
from kvfill.measure.sizing.slo import SLO, TICKS


class Prefills(NamedTuple):
    times: Floats  # the middle of each tick in which a prompt arrives
    tokens: Floats
    hits: Floats
    slow: SlowPrompts | None

    def hit_rate(self, since: float = -math.inf, until: float = math.inf) -> float:
        within = (self.times >= since) & (self.times < until)
        return float(self.hits[within].sum() / max(1, self.tokens[within].sum()))


def prefills_of(
    parts: Iterable[tuple[Stretch, float, Simulated]],
    prefixes: Prefixes,
    model: ReplicaModel,
    slo: SLO,
) -> Prefills:
    """Parts overlap, so each comes with the time from which the next one counts its prompts."""
    sums, count, slowest, tick = [], 0, None, slo.window / TICKS
    for part, until, simulated in parts:
        progress = simulated.progress
        rows = np.flatnonzero((progress["arrived"] >= part.start) & (progress["arrived"] < until))
        own, prompts = progress[rows], part.arrivals["prompt_len"][rows]
        ticks, of_each = np.unique((own["arrived"] - part.start) // tick, return_inverse=True)
        times = part.start + (ticks + 0.5) * tick
        sums.append([times, np.bincount(of_each, prompts), np.bincount(of_each, own["hit"])])
        alone = model.first_token_alone(prompts, prompts - own["hit"]) * (own["began"] < np.inf)
        too_slow = int(np.count_nonzero(alone > (slo.first_token or np.inf)))
        count += too_slow
        if too_slow and (slowest is None or alone.max() > slowest[0]):
            at = alone.argmax()
            slowest = alone[at], part.arrivals[: rows[at] + 1], own[at]
    times, tokens, hits = np.concatenate(sums, axis=1)
    if slowest is None:
        return Prefills(times, tokens, hits, None)
    seconds, earlier, its = slowest
    slow = SlowPrompts(
        count=count,
        start_s=its["arrived"],
        tokens=earlier["prompt_len"][-1],
        uncached_tokens=earlier["prompt_len"][-1] - its["hit"],
        ms=1000 * seconds,
        shared_tokens=sharing_among(earlier, earlier["prompt_len"], prefixes).tokens[-1],
    )
    return Prefills(times, tokens, hits, slow)
