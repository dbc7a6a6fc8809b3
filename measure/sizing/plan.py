"""What one trial sends: a share's window, and the requests that are in flight when it opens."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvfill.measure.inputs.arrivals import Arrivals
from kvfill.measure.inputs.prefixes import Prefixes
from kvfill.measure.inputs.trace_table import Floats, Ints
from kvfill.measure.sizing.latency import LatencyModel
from kvfill.measure.sizing.prefill import EVERY_TOKEN
from kvfill.measure.sizing.replica import Limits, ReplicaModel
from kvfill.measure.sizing.scheduler import ROUNDING
from kvfill.measure.sizing.search import Share
from kvfill.measure.sizing.simulation import Simulated, Stretch, WarmStart, simulate
from kvfill.measure.sizing.slo import FIRST_TOKENS, SLO
from kvfill.measure.sizing.warm_cache import Filled, fills_of

# A warm start gets twice the time that admission is expected to take, and this much more.
LEAD_SECONDS, LEAD_STEPS = 0.25, 4


class Plan(NamedTuple):
    """Its clock starts when the first requests are sent, `lead` seconds before the window."""

    arrivals: Arrivals  # as they are sent: a warm one with its output so far in its prompt
    generated: Ints  # how long that output is
    prefixes: Prefixes
    start: float  # of the window, in the trace's own time
    lead: float
    seconds: float
    num_warm: int
    at_once: int  # about so many decode together
    # On a replica that prefills:
    warm: WarmStart | None = None
    fills: Sequence[Filled] = ()  # that put its prefix cache in place
    grace: float = 0.0  # how long after the window its first tokens are waited for

    @property
    def digest(self) -> str:
        columns = [self.arrivals[name] for name in ("time", "prompt_len", "output_len")]
        figures = np.round(np.concatenate([*columns, [self.lead, self.seconds]]), 4)
        return hashlib.sha256(figures.tobytes()).hexdigest()[:16]

    def forecast(self, model: ReplicaModel, slo: SLO) -> Simulated:
        """Its first window is the trial's."""
        simulated = self._simulated(model, slo, 0.0)
        if not self.warm:
            return simulated
        later = self._simulated(model, slo, self.grace)
        for name in FIRST_TOKENS:
            simulated.windows[name][:1] = later.windows[name][:1]
        simulated.progress["hit"] = later.progress["hit"]
        return simulated._replace(first_token_s=later.first_token_s)

    def first_token_s(self, model: ReplicaModel, slo: SLO) -> Floats:
        return self._simulated(model, slo, self.grace).first_token_s

    def _simulated(self, model: ReplicaModel, slo: SLO, beyond: float) -> Simulated:
        stretch = Stretch(self.arrivals, self.lead, self.lead + slo.window + beyond)
        return simulate(stretch, self.prefixes, model, slo, hangs_up=True, warm=self.warm)

    def routes(self, front_ends: int, slo: SLO) -> Ints:
        """Where a replica has several front ends, each request goes to the least loaded."""
        if self.warm:  # Each rank has a prefix cache of its own.
            return self.warm.ranks
        stretch = Stretch(self.arrivals, self.lead, self.lead + slo.window)
        blind = ReplicaModel(LatencyModel.constant(slo.seconds))
        routes: Ints = simulate(stretch, self.prefixes, blind, slo, front_ends).progress["replica"]
        return routes % front_ends


def plan_of(
    share: Share,
    prefixes: Prefixes,
    model: ReplicaModel,
    slo: SLO,
    lead: float | None = None,
    cache: Limits | None = None,
) -> Plan:
    """With a `lead`, nothing depends on the server: no turn waits for the end of another.

    `cache` are the limits that the prefix cache goes by, if not the model's.
    """
    timed, start = share.arrivals.copy(), share.start
    timed["delay"] = np.nan

    def state_at(time: float, model: ReplicaModel = model) -> Simulated:
        stretch = Stretch(timed, time, time)
        return simulate(stretch, prefixes, model, slo, warm=WarmStart(share.ranks))

    def in_flight(state: Simulated, time: float) -> tuple[Ints, Ints]:
        """Those that have not ended, and the tokens that each has made."""
        rows = np.flatnonzero(state.progress["ended"] > time)
        made = state.progress["made"][rows].astype(np.int64)
        return rows, made.clip(0, timed["output_len"][rows] - 1)

    is_fixed = lead is not None
    if lead is None:
        rows, made = in_flight(state_at(start), start)
        contexts = (timed["prompt_len"][rows] + made)[timed["time"][rows] < start]
        lead = 2 * float(model.seconds_to_admit(contexts.astype(float)).sum())
        lead += LEAD_SECONDS + LEAD_STEPS * model.latency.alone(0)
        if model.prefill:
            # The step that admits the warm requests is not timed, and it may hold a whole chunk.
            chunks = min(LEAD_STEPS * float(model.prefill.by_size[-1]), slo.window / LEAD_STEPS)
            # It opens as a step ends, since a request cannot begin in the middle of a chunk.
            replica = state_at(start - lead - chunks).replicas[0]
            rest = (replica["step_ends"] - replica["clock"]) * replica["pace"] - ROUNDING
            lead += chunks - float(np.clip(rest, 0, chunks))
    opens = max(start - lead, min(start, float(timed["time"][0])))
    state = state_at(opens)
    rows, generated = in_flight(state, opens)
    sent = timed[rows]
    is_warm = sent["time"] < opens
    if not is_fixed:
        waits = np.isin(share.awaited[rows], rows) & ~is_warm
        sent["delay"][waits] = share.arrivals["delay"][rows][waits]
    sent["time"] = (sent["time"] - opens).clip(0)
    sent["prompt_len"] += generated
    sent["output_len"] -= generated
    counts = int(is_warm.sum()), max(1, int(share.pool["peak_requests"][0]))
    plan = Plan(sent, generated, prefixes, start, start - opens, slo.window, *counts)
    if model.prefill is None:
        return plan
    uncached = np.where(is_warm, state.progress["uncached"][rows].clip(1), EVERY_TOKEN)
    cached = (state_at(opens, model._replace(limits=cache)) if cache else state).cached
    warm = WarmStart(share.ranks[rows], uncached, cached)
    is_caching = (cache or model.limits).shares_prefixes
    fills = fills_of(sent, warm, plan.num_warm, prefixes) if is_caching else []
    return plan._replace(warm=warm, fills=fills, grace=max(slo.window, slo.first_token or 0))
