"""The next questions, which the simulation answers with what the trials have taught it."""

import math
from dataclasses import replace

import numpy as np

from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.sizing.result import (
    Estimates,
    Needed,
    Obstacle,
    PoolEstimate,
    SizeProvenance,
    SizeResult,
    SlowPrompts,
    TrafficSummary,
)
from kvfill.measure.sizing.search import Simulator
from kvfill.measure.sizing.simulation import ROUTERS
from kvfill.measure.sizing.traffic import Traffic

HOUR = 3600
FARTHEST = 8  # No estimate looks beyond about so many times the answer.
MULTIPLES = (1.5, 2.0)
TARGETS = (0.5, 0.75, 1.0, 1.5, 2.0)  # as multiples of the one that was asked for


def with_estimates(
    result: SizeResult, simulator: Simulator, traffic: Traffic, answer: int | None
) -> SizeResult:
    replicas = answer or result.provenance.replicas
    if not replicas:
        slow = _slow_prompts(simulator, simulator.most_replicas)
        figures = {"obstacle": _obstacle(simulator, slow), "slow_prompts": slow}
        return result.model_copy(update=figures)
    failing = replicas - bool(answer)
    is_met = failing and not simulator.holds(failing)
    limit = simulator.limit_met(failing) if is_met else simulator.nearest_target(replicas)
    start = simulator.worst_start(replicas, simulator.nearest_target(replicas))
    return result.model_copy(
        update={
            "traffic": traffic.summary_at(start),
            "estimates": _estimates(simulator, traffic, replicas, result.provenance),
            "decided_by": limit,
            "slow_prompts": _slow_prompts(simulator, replicas),
        }
    )


def _slow_prompts(simulator: Simulator, replicas: int) -> SlowPrompts | None:
    return simulator.prefills(replicas).slow if simulator.slo.first_token else None


def _estimates(
    simulator: Simulator, traffic: Traffic, replicas: int, provenance: SizeProvenance
) -> Estimates:
    most = FARTHEST * (replicas + 1)
    estimates = Estimates(
        most_replicas=most,
        pool=_pool(simulator, traffic.summary, replicas),
        one_replica_down=_pool(simulator, traffic.summary, replicas - 1) if replicas > 1 else None,
    )
    if provenance.replicas:
        return estimates
    busiest, slo = simulator.busiest_parts(replicas), simulator.slo
    for router in ROUTERS:
        other = replace(busiest, router=router)
        needed = replicas if router == simulator.router else other.fewest(replicas, 1, most)
        estimates.by_router.append(Needed(replicas=needed, router=router))
    needed = replicas
    for multiple in MULTIPLES:  # More traffic needs no fewer, whatever luck a pool has.
        more = busiest.multiplied(multiple)
        needed = needed and more.fewest(round(multiple * replicas), needed, most)
        estimates.by_traffic.append(Needed(replicas=needed, traffic_multiple=multiple))
    for factor in TARGETS:
        other = replace(busiest, slo=slo.scaled(factor))
        # A tighter target needs no fewer, and a looser one no more.
        bounds = (replicas, most) if factor < 1 else (1, replicas)
        needed = replicas if factor == 1 else other.fewest(replicas, *bounds)
        needed = needed if factor < 1 else needed or replicas
        tpot, ttft = (ms and factor * ms for ms in (provenance.max_tpot_ms, provenance.max_ttft_ms))
        estimates.by_target.append(Needed(replicas=needed, max_tpot_ms=tpot, max_ttft_ms=ttft))
    estimates.by_hour.extend(_by_hour(simulator, traffic, replicas))
    return estimates


def _obstacle(simulator: Simulator, slow: SlowPrompts | None) -> Obstacle:
    """Where no number of replicas holds."""
    replicas, latency, slo = simulator.most_replicas, simulator.model.latency, simulator.slo
    limit = simulator.limit_met(replicas)
    if slow and limit == "first_token":
        return Obstacle(
            cause="prompts", start_s=slow.start_s, context=slow.tokens, ms=slow.ms, at_once=1
        )
    share = simulator.hardest(replicas, limit)
    arrivals = share.arrivals
    contexts = arrivals["prompt_len"] + arrivals["output_len"]
    paces = latency.pace(np.ones(len(arrivals), np.int64), contexts.astype(np.float64))
    is_near = arrivals["time"] + 2 * paces * arrivals["output_len"] > share.start
    longest = int(np.where(is_near, contexts, 0).argmax())
    at_once = int(share.pool["peak_requests"][0])
    shortest = min(int(part.arrivals["prompt_len"].min()) for part in simulator.parts)
    figures = {"start_s": arrivals["time"][longest], "at_once": at_once}
    figures |= {"context": contexts[longest], "ms": 1000 * paces[longest]}
    if latency.alone(shortest) > slo.seconds:
        figures |= {"context": shortest, "ms": 1000 * latency.alone(shortest)}
        return Obstacle(cause="every_request", **figures)
    if paces[longest] > slo.seconds:
        return Obstacle(cause="request", **figures)
    is_a_session = at_once > 1 and simulator.router == "session-hash"
    return Obstacle(cause="session" if is_a_session else "traffic", **figures)


def _pool(simulator: Simulator, summary: TrafficSummary, replicas: int) -> PoolEstimate:
    windows, slo, points = simulator.windows(replicas), simulator.slo, len(summary.mean_loads)
    windows = windows[windows["peak_requests"] > 0]
    middles = (windows["start"] + summary.window_s / 2) / summary.seconds

    def each_worst(ms: Floats) -> list[float | None]:
        worst = np.zeros(points)
        np.maximum.at(worst, (middles * points).astype(np.int64).clip(0, points - 1), ms)
        return [round(each, 3) or None for each in worst.tolist()]

    ms, first_ms = 1000 * slo.statistic(windows), 1000 * slo.first_statistic(windows)
    return PoolEstimate(
        replicas=replicas,
        failures=slo.failures(windows),
        held_ms=ms.max(),
        failing_share=np.any(list(slo.missed(windows).values()), axis=0).mean(),
        each_held_ms=each_worst(ms),
        held_ttft_ms=first_ms.max() or None,
        each_ttft_ms=each_worst(first_ms) if slo.first_token else [],
        prefix_hit_rate=simulator.prefills(replicas).hit_rate() if slo.first_token else None,
    )


def _by_hour(simulator: Simulator, traffic: Traffic, replicas: int) -> list[Needed]:
    """For the windows that begin in each hour of the log's own clock."""
    began = traffic.summary.began_at
    past = began.minute * 60 + began.second + began.microsecond / 1e6 if began else 0.0
    last = float(traffic.arrivals["time"][-1])
    hours = range(math.floor((traffic.start + past) / HOUR), math.floor((last + past) / HOUR) + 1)
    if len(hours) == 1:
        return [Needed(replicas=replicas, start_s=hours[0] * HOUR - past)]
    by_hour, needed = [], replicas
    for hour in hours:
        start = hour * HOUR - past
        stretch = traffic.stretch(max(start, traffic.start), start + HOUR)
        ends = stretch.arrivals["time"] + stretch.arrivals["output_len"] * traffic.pace
        if (ends > start).any():
            needed = replace(simulator, parts=[stretch]).fewest(needed, 1, replicas) or replicas
        else:
            needed = 0
        by_hour.append(Needed(replicas=needed, start_s=start))
    return by_hour
