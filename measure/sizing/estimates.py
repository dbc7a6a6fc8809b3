"""The next questions, which the simulation answers with what the trials have taught it."""

import math
from dataclasses import replace

import numpy as np

from kvfill.measure.sizing.result import (
    Estimates,
    Needed,
    Obstacle,
    PoolEstimate,
    SizeProvenance,
    TrafficSummary,
)
from kvfill.measure.sizing.search import Simulator
from kvfill.measure.sizing.simulation import ROUTERS
from kvfill.measure.sizing.traffic import Traffic

HOUR = 3600
FARTHEST = 8  # No estimate looks beyond about so many times the answer.
MULTIPLES = (1.5, 2.0)
TARGETS = (0.5, 0.75, 1.0, 1.5, 2.0)  # as multiples of the one that was asked for


def estimates_of(
    simulator: Simulator,
    traffic: Traffic,
    replicas: int,
    provenance: SizeProvenance,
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
    for multiple in MULTIPLES:
        needed = busiest.multiplied(multiple).fewest(round(multiple * replicas), replicas, most)
        estimates.by_traffic.append(Needed(replicas=needed, traffic_multiple=multiple))
    for factor in TARGETS:
        other = replace(busiest, slo=slo._replace(seconds=factor * slo.seconds))
        # A tighter target needs no fewer, and a looser one no more.
        bounds = (replicas, most) if factor < 1 else (1, replicas)
        needed = replicas if factor == 1 else other.fewest(replicas, *bounds)
        needed = needed if factor < 1 else needed or replicas
        ms = factor * provenance.max_tpot_ms
        estimates.by_target.append(Needed(replicas=needed, max_tpot_ms=ms))
    estimates.by_hour.extend(_by_hour(simulator, traffic, replicas))
    return estimates


def obstacle_of(simulator: Simulator) -> Obstacle:
    """Where no number of replicas holds."""
    replicas, latency, slo = simulator.most_replicas, simulator.model.latency, simulator.slo
    share = simulator.hardest(replicas, simulator.limit_met(replicas))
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
    ms, worst = 1000 * slo.statistic(windows), np.zeros(points)
    middles = (windows["start"] + summary.window_s / 2) / summary.seconds
    np.maximum.at(worst, (middles * points).astype(np.int64).clip(0, points - 1), ms)
    return PoolEstimate(
        replicas=replicas,
        failures=slo.failures(windows),
        held_ms=ms.max(),
        failing_share=np.any(list(slo.missed(windows).values()), axis=0).mean(),
        each_held_ms=[round(each, 3) or None for each in worst.tolist()],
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
