"""What one trial sends: a share's window, and the requests that are in flight when it opens."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvfill.measure.backend import Scheduled
from kvfill.measure.inputs.arrivals import NO_TURN, Arrivals, awaited_turns
from kvfill.measure.inputs.prefixes import Prefixes
from kvfill.measure.inputs.sharing import SharedPrompts, Tokens, sharing_among
from kvfill.measure.inputs.trace_table import Ints
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.sizing.latency import LatencyModel
from kvfill.measure.sizing.replica import ReplicaModel
from kvfill.measure.sizing.search import Share
from kvfill.measure.sizing.simulation import Simulated, Stretch, simulate
from kvfill.measure.sizing.slo import SLO

# A warm start gets twice the time that admission is expected to take, and this much more.
LEAD_SECONDS, LEAD_STEPS = 0.25, 4
# Stitched texts begin alike, so this many of a prompt's own first tokens are random.
DISTINCT_TOKENS = 4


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

    @property
    def digest(self) -> str:
        columns = [self.arrivals[name] for name in ("time", "prompt_len", "output_len")]
        figures = np.round(np.concatenate([*columns, [self.lead, self.seconds]]), 4)
        return hashlib.sha256(figures.tobytes()).hexdigest()[:16]

    def forecast(self, model: ReplicaModel, slo: SLO) -> Simulated:
        stretch = Stretch(self.arrivals, self.lead, self.lead + slo.window)
        return simulate(stretch, self.prefixes, model, slo, hangs_up=True)

    def routes(self, front_ends: int, slo: SLO) -> Ints:
        """Where a replica has several front ends, each request goes to the least loaded."""
        stretch = Stretch(self.arrivals, self.lead, self.lead + slo.window)
        blind = ReplicaModel(LatencyModel.constant(slo.seconds))
        routes: Ints = simulate(stretch, self.prefixes, blind, slo, front_ends).progress["replica"]
        return routes % front_ends


def plan_of(
    share: Share, prefixes: Prefixes, model: ReplicaModel, slo: SLO, lead: float | None = None
) -> Plan:
    """With a `lead`, nothing depends on the server: no turn waits for the end of another."""
    timed, start = share.arrivals.copy(), share.start
    timed["delay"] = np.nan

    def in_flight_at(time: float) -> tuple[Ints, Ints]:
        """Those that have not ended, and the tokens that each has made."""
        progress = simulate(Stretch(timed, time, time), prefixes, model, slo).progress
        rows = np.flatnonzero(progress["ended"] > time)
        made = progress["made"][rows].astype(np.int64)
        return rows, made.clip(0, timed["output_len"][rows] - 1)

    is_fixed = lead is not None
    if lead is None:
        rows, made = in_flight_at(start)
        contexts = (timed["prompt_len"][rows] + made)[timed["time"][rows] < start]
        lead = 2 * float(model.seconds_to_admit(contexts.astype(float)).sum())
        lead += LEAD_SECONDS + LEAD_STEPS * model.latency.alone(0)
    opens = max(start - lead, min(start, float(timed["time"][0])))
    rows, generated = in_flight_at(opens)
    sent = timed[rows]
    is_warm = sent["time"] < opens
    if not is_fixed:
        waits = np.isin(share.awaited[rows], rows) & ~is_warm
        sent["delay"][waits] = share.arrivals["delay"][rows][waits]
    sent["time"] = (sent["time"] - opens).clip(0)
    sent["prompt_len"] += generated
    sent["output_len"] -= generated
    counts = int(is_warm.sum()), max(1, int(share.pool["peak_requests"][0]))
    return Plan(sent, generated, prefixes, start, start - opens, slo.window, *counts)


def schedule_of(plan: Plan, workload: Workload, routes: Ints) -> Iterator[Scheduled]:
    """One at a time, since a prompt's tokens are needed only until they are encoded."""
    seed, at_once = int(plan.digest, 16), plan.at_once

    def own_tokens(lengths: Sequence[int], counts: Sequence[int]) -> list[Tokens]:
        generator = np.random.default_rng((workload.info.seed % (1 << 64), seed))
        vocab = workload.info.vocab_size
        own = [generator.integers(vocab, size=count, dtype=np.int32) for count in counts]
        # Requests that decode together end in different passages, as those of a batch do.
        for first in range(0, len(own), at_once) if workload.stitches else ():
            texts = workload.passages(lengths[first : first + at_once], (seed, first))
            for text, tokens in zip(texts, own[first : first + at_once], strict=True):
                tokens[DISTINCT_TOKENS:] = text[len(text) - len(tokens) + DISTINCT_TOKENS :]
        return own

    arrivals = plan.arrivals
    sharing = sharing_among(arrivals, arrivals["prompt_len"] - plan.generated, plan.prefixes)
    prompts = SharedPrompts(arrivals["prompt_len"].tolist(), sharing, own_tokens)
    rows = arrivals[["time", "delay", "output_len"]].tolist()
    columns = rows, awaited_turns(arrivals).tolist(), routes.tolist()
    for index, ((time, delay, output_len), awaited, route) in enumerate(zip(*columns, strict=True)):
        at, after = (time, None) if awaited == NO_TURN else (delay, awaited)
        yield Scheduled(prompts[index].tolist(), output_len, at, after, route)
