"""A pool of simulated replicas behind a router, and a tally of each of its windows."""

from typing import NamedTuple, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvfill.measure.inputs.arrivals import Arrivals, awaited_turns
from kvfill.measure.inputs.prefixes import Prefixes
from kvfill.measure.inputs.sessions import NO_TURN
from kvfill.measure.inputs.trace_table import Floats, Ints
from kvfill.measure.sizing.event_loop import run_events
from kvfill.measure.sizing.first_tokens import tally_first_tokens
from kvfill.measure.sizing.independent_ranks import ranks_apart, rejoined
from kvfill.measure.sizing.prefill import EVERY_TOKEN
from kvfill.measure.sizing.prefill_steps import RANK, Costs
from kvfill.measure.sizing.prefix_cache import CACHED
from kvfill.measure.sizing.replica import ReplicaModel
from kvfill.measure.sizing.result import Router
from kvfill.measure.sizing.scheduler import NOBODY, PROGRESS, REPLICA, Rules
from kvfill.measure.sizing.slo import SLO, SUMS, TICKS, Tallies

ROUTERS: tuple[Router, ...] = get_args(Router)


class Stretch(NamedTuple):
    """Windows begin from `start` on, and end by `stop`. Earlier arrivals warm the pool up."""

    arrivals: Arrivals
    start: float
    stop: float


class WarmStart(NamedTuple):
    """What is settled beforehand for the requests of one replica that prefills."""

    ranks: Ints
    uncached: Ints | int = EVERY_TOKEN
    cached: NDArray[np.void] = np.zeros(0, CACHED)  # oldest first


class Simulated(NamedTuple):
    windows: Tallies
    ticks: Tallies
    progress: NDArray[np.void]  # of each request, when it stopped
    replicas: NDArray[np.void]
    cached: NDArray[np.void]  # the prefix cache of a lone replica, oldest first
    first_token_s: Floats  # of each request, with prefill. One that is cut off has its wait so far.


def simulate(
    stretch: Stretch,
    prefixes: Prefixes,
    model: ReplicaModel,
    slo: SLO,
    replicas: int = 1,
    router: Router = "least-loaded",
    usual_pace: float = 0.0,
    hangs_up: bool = False,
    warm: WarmStart | None = None,
) -> Simulated:
    """With `hangs_up`, the requests that are cut off count too, as they do in a trial."""
    model, apart = ranks_apart(model)
    arrivals, latency, limits = stretch.arrivals, model.latency, model.limits
    progress = np.zeros(len(arrivals), PROGRESS)
    progress["arrived"] = progress["began"] = progress["ended"] = np.inf
    progress["replica"] = progress["next_turn"] = NOBODY
    if model.prefill:
        progress["rank"], progress["uncached"] = warm[:2] if warm else (NOBODY, EVERY_TOKEN)
    awaited = awaited_turns(arrivals)
    waits = awaited != NO_TURN
    progress["next_turn"][awaited[waits]] = np.flatnonzero(waits)
    states = np.zeros(replicas * apart, REPLICA)
    states["first_waiting"] = NOBODY
    rules = Rules(
        slots=int(min(limits.slots, len(latency.paces) - 1, max(1, len(arrivals)))),
        most_open=float(limits.most_open),
        cache_tokens=float(limits.cache_tokens),
        tokens_per_request=float(limits.tokens_per_request),
        target=float(slo.seconds),
        of_requests=slo.of_requests,
        allowed_wait=float(slo.allowed_wait),
        usual_pace=float(usual_pace),
        prefills=model.prefill is not None,
        ranks=model.prefill.ranks if model.prefill else 1,
        apart=apart,
    )
    # A request's own time is a mean over many steps, in which their noise cancels.
    noise = np.array([[0.0, 1.0]]) if slo.of_requests else latency.noise
    ranks = np.zeros(len(states) * rules.ranks, RANK)
    ticks, cached = run_events(
        (arrivals, progress, states, latency.paces, latency.contexts),
        prefixes if limits.shares_prefixes else prefixes[:0],
        np.flatnonzero(~waits),
        rules,
        ROUTERS.index(router),
        (float(stretch.start), float(stretch.stop), slo.window / TICKS),
        (noise, (slo.percentile or 0) / 100, hangs_up),
        (_costs(model), ranks, warm.cached if warm else np.zeros(0, CACHED)),
    )
    states = rejoined(states, progress, ticks, apart) if apart > 1 else states
    windows, seconds = _windows(ticks[1:]), np.zeros(0)
    if model.prefill:
        with np.errstate(invalid="ignore"):  # It is NaN for one that never came.
            seconds = np.minimum(progress["began"], stretch.stop) - progress["arrived"]
        seconds = np.maximum(seconds + model.prefill.delay_of(arrivals["prompt_len"]), 0)
        was_refused = (progress["ended"] < np.inf) & (progress["began"] == np.inf)
        rows = np.flatnonzero((progress["tick"] > 0) & ~was_refused)
        rows = rows[np.argsort(progress["arrived"][rows], kind="stable")]
        of_each, least = progress["tick"][rows] - 1, 0 if hangs_up else slo.fewest_first_tokens
        tally_first_tokens(windows, of_each, TICKS, seconds[rows], slo, least)
    return Simulated(windows, ticks[1:], progress, states, cached, seconds)


def _costs(model: ReplicaModel) -> Costs:
    prefill = model.prefill
    if prefill is None:
        return Costs(1, 1, 1, 1, 1.0, *[np.zeros(2)] * 4)
    budget, chunk, block, *_, stages = prefill.rules
    tables = prefill.sizes, prefill.by_size, prefill.contexts, prefill.by_context
    return Costs(budget, chunk, block, stages, float(model.latency.tokens_per_step), *tables)


def _windows(ticks: Tallies) -> Tallies:
    """Each tick has the percentile and the slow times of the window that ends with it."""
    if not len(ticks):
        return ticks
    length = min(TICKS, len(ticks))
    windows = ticks[length - 1 :].copy()
    windows["start"] = ticks["start"][: len(windows)]
    for name in SUMS:
        if name != "slow_times":
            windows[name] = sliding_window_view(ticks[name], length).sum(axis=1)
    for name in ("peak_requests", "peak_cache"):
        windows[name] = sliding_window_view(ticks[name], length).max(axis=1)
    return windows
