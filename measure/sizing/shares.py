"""Cuts traffic into one share for each replica."""

import heapq

import numpy as np

from kvfill.measure.inputs.trace_table import Ints, Trace
from kvfill.measure.sizing.load import STEP_TOKENS, Load
from kvfill.measure.sizing.traffic import Window


def route(trace: Trace, replicas: int, pace: float) -> Ints:
    """Each request's replica. A new session goes to the least loaded one, and stays there."""
    requests = trace.requests
    if replicas == 1:
        return np.zeros(len(trace), np.int64)
    weights = requests["prompt_len"] + requests["output_len"] // 2 + STEP_TOKENS
    ends = requests["time"] + requests["output_len"] * pace
    # Each replica's load, and its latest request, so that equally loaded ones take turns.
    states = [(0, replica - replicas, replica) for replica in range(replicas)]
    lightest = list(states)  # a heap, which also holds states that are out of date
    in_flight: list[tuple[float, int, int]] = []
    homes: dict[int, int] = {}
    routed = []
    columns = (each.tolist() for each in (requests["time"], ends, weights, requests["session"]))
    for index, (time, end, weight, session) in enumerate(zip(*columns, strict=True)):
        while in_flight and in_flight[0][0] <= time:
            _, replica, freed = heapq.heappop(in_flight)
            states[replica] = (states[replica][0] - freed, *states[replica][1:])
            heapq.heappush(lightest, states[replica])
        while lightest[0] != states[lightest[0][2]]:
            heapq.heappop(lightest)
        replica = homes.setdefault(session, lightest[0][2])
        states[replica] = states[replica][0] + weight, index, replica
        heapq.heappush(lightest, states[replica])
        heapq.heappush(in_flight, (end, replica, weight))
        routed.append(replica)
    return np.array(routed, np.int64)


def shares_of(window: Window, replicas: int, pace: float) -> list[Window]:
    """The one with the most load comes first."""

    def weight(share: Trace) -> float:
        load, start, seconds = Load.at_pace(share, pace), window.start, window.seconds
        return float(load.mean(start, seconds)) + load.peak(start, start + seconds)[0]

    routed = route(window.trace, replicas, pace)
    order = np.argsort(routed, kind="stable")
    shares = np.split(order, np.flatnonzero(np.diff(routed[order])) + 1)
    traces = sorted(map(window.trace.take, shares), key=weight, reverse=True)
    return [window._replace(trace=trace) for trace in traces]
