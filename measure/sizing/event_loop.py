"""The compiled loop of a simulated pool: it routes each arrival, and tallies each tick."""

import heapq
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.compiled import compiled
from kvfill.measure.sizing import prefill_steps, prefix_cache, scheduler
from kvfill.measure.sizing.latency import BUCKET
from kvfill.measure.sizing.prefill_steps import Prefill
from kvfill.measure.sizing.scheduler import BUCKETS, NOBODY, Pool, Rules
from kvfill.measure.sizing.slo import TALLY, TICKS, Tallies

LEAST_LOADED, ROUND_ROBIN, SESSION_HASH = range(3)


@compiled
def _route(router: int, loads: Any, session: int, latest: int) -> int:
    """None of them knows how long an output will be."""
    count = len(loads)
    chosen = (latest + 1) % count
    if router == LEAST_LOADED:  # Those with equally few requests take turns.
        fewest = loads.min()
        while loads[chosen] != fewest:
            chosen = chosen + 1 if chosen + 1 < count else 0
    elif router == SESSION_HASH:  # By rendezvous, so a new replica only takes sessions away.
        highest = np.uint64(0)
        for index in range(count):
            mixed = np.uint64(session * 65536 + index + 1) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
            if mixed >= highest:
                chosen, highest = index, mixed
    return chosen


@compiled
def _summed(loads: Any, apart: int) -> Any:
    """The router sees only whole replicas."""
    return loads if apart == 1 else loads.reshape(-1, apart).sum(axis=1).astype(np.int32)


@compiled
def _placed(progress: Any, row: int, replica: int, ranks: Any, rules: Rules) -> int:
    """Gives a request a rank, unless it has one. Returns what simulates that rank."""
    its, count = progress[row], rules.ranks * rules.apart
    if its.rank == NOBODY:
        its.rank = prefill_steps.rank_for(ranks, replica * count, count, row)
    place = replica * count + int(its.rank)
    its.rank = place % rules.ranks
    return place // rules.ranks


@compiled
def _slower(beyond: Any, noise: Any, bucket: int) -> float:
    """How many times lie in this bucket or a higher one, once noise has scattered them."""
    count = 0.0
    for row in range(len(noise)):
        count += noise[row, 1] * beyond[min(max(bucket - int(noise[row, 0]), 0), 2 * BUCKETS)]
    return count


@compiled
def _close_window(tally: Any, histograms: Any, noise: Any, share: float, target: float) -> None:
    beyond = np.zeros(2 * BUCKETS + 1)
    for tick in range(TICKS):
        for bucket in range(2 * BUCKETS):
            beyond[bucket] += histograms[tick, bucket]
    for bucket in range(2 * BUCKETS - 1, -1, -1):
        beyond[bucket] += beyond[bucket + 1]
    if not beyond[0]:
        return
    tally.slow_times = _slower(beyond, noise, BUCKETS)
    low, high, allowed = 0, 2 * BUCKETS, (1 - share) * beyond[0]
    while high - low > 1:
        middle = (low + high) // 2
        if _slower(beyond, noise, middle) > allowed:
            low = middle
        else:
            high = middle
    tally.percentile_s = target * math.exp((low + 0.5 - BUCKETS) * BUCKET)


@compiled
def _hang_up(pool: Pool, now: float, tally: Any, rules: Rules, counts: bool) -> None:
    """Notes how far each request has come."""
    for index in range(len(pool.replicas)):
        replica = pool.replicas[index]
        for place in range(replica.prefilling, replica.running):
            row = pool.running[index, place]
            its = pool.progress[row]
            its.made = pool.arrivals[row].output_len - (its.last_clock - replica.clock)
            if counts and rules.of_requests and its.made > 2:
                seconds = (now - its.began) / (its.made - rules.prefills)
                scheduler.count_times(pool.histogram, tally, rules, seconds, 1.0)
        row = replica.first_waiting
        while row != NOBODY and not rules.prefills:
            its = pool.progress[row]
            if its.began == np.inf and now - its.arrived > rules.allowed_wait:
                pool.ticks[its.tick].queued += 1
            row = its.next_waiting


@compiled
def run_events(
    arrays: Any,
    prefixes: Any,
    timed: Any,
    rules: Rules,
    router: int,
    clock: Any,
    tail: Any,
    for_prefill: Any,
) -> tuple[Tallies, NDArray[np.void]]:
    """Returns the ticks, but for those of long idle times. The first is all of the warm-up."""
    costs, ranks, cached = for_prefill
    prefill = Prefill(costs, ranks, prefix_cache.caches_of(ranks, cached, rules.prefills))
    arrivals, progress, replicas, paces, contexts = arrays
    (start, stop, tick_seconds), (noise, share, hangs_up) = clock, tail
    running = np.empty((len(replicas), rules.slots), np.int32)
    loads, due = np.zeros(len(replicas), np.int32), np.full(len(replicas), np.inf)
    holders, turns = {(-1, -1, -1): 0}, [(np.inf, 0)]
    ticks, histogram = np.zeros(256, TALLY), np.zeros(2 * BUCKETS)
    histograms = np.zeros((TICKS, 2 * BUCKETS))
    tick, number, idle_ticks, coming, latest = 0, 0, 0, 0, -1
    while True:
        pool = Pool(
            arrivals, progress, replicas, running, loads, due,
            paces, contexts, prefixes, holders, ticks, histogram,
        )  # fmt: skip
        edge, tally = min(start + number * tick_seconds, stop), ticks[tick]
        tally.start, tally.peak_requests = edge - tick_seconds, loads.max()
        while True:
            index: Any = due.argmin()
            its_time = arrivals[timed[coming]].time if coming < len(timed) else np.inf
            arrives = min(its_time, turns[0][0])
            now = min(arrives, due[index])
            if now >= edge:
                break
            if due[index] <= arrives:
                scheduler.decode_until(replicas[index], now, histogram, tally, rules)
                # Late in a long trace, a time has too few digits to get the clock there.
                behind = replicas[index].until - replicas[index].clock
                replicas[index].clock += behind
                behind *= replicas[index].running - replicas[index].prefilling
                replicas[index].cached += behind
                replicas[index].contexts += behind
                row: Any = scheduler.stop_one(pool, index, tally, rules)
                if row != NOBODY and rules.prefills:
                    prefill_steps.end(pool, prefill, index, row, rules)
                if row != NOBODY and progress[row].next_turn != NOBODY:
                    row = progress[row].next_turn
                    heapq.heappush(turns, (now + arrivals[row].delay, row))
            else:
                if its_time <= turns[0][0]:
                    row, coming = timed[coming], coming + 1
                else:
                    row = heapq.heappop(turns)[1]
                latest = _route(router, _summed(loads, rules.apart), arrivals[row].session, latest)
                index = _placed(progress, row, latest, ranks, rules)
                progress[row].arrived, progress[row].replica, progress[row].tick = now, index, tick
                tally.requests += 1
                tally.peak_requests = max(tally.peak_requests, loads[index] + 1)
                replicas[index].peak_requests = max(replicas[index].peak_requests, loads[index] + 1)
                if loads[index] >= rules.most_open:
                    tally.refused += 1
                    progress[row].ended = now
                    continue
                loads[index] += 1
                scheduler.decode_until(replicas[index], now, histogram, tally, rules)
                scheduler.wait(progress, replicas[index], row, False)
                ranks[index * rules.ranks + progress[row].rank].open += rules.prefills
            if rules.prefills:
                prefill_steps.advance(pool, prefill, index, rules)
            else:
                scheduler.admit(pool, index, rules)
        for index in range(len(replicas)):
            scheduler.decode_until(replicas[index], edge, histogram, tally, rules)
            if not tick:
                replicas[index].excess = replicas[index].peak_cache = 0.0
                replicas[index].peak_requests = loads[index]
        is_over = edge >= stop - 1e-6 * tick_seconds or (now == np.inf and tick > 0)
        if is_over:
            _hang_up(pool, edge, tally, rules, hangs_up)
        for bucket in range(2 * BUCKETS):
            histograms[tick % TICKS, bucket] = histogram[bucket] if tick else 0.0
            histogram[bucket] = 0.0
        if share:
            _close_window(tally, histograms, noise, share, rules.target)
        if is_over:
            listed = len(ranks) if rules.prefills and len(replicas) == rules.apart else 0
            return ticks[: tick + 1], prefix_cache.contents_of(prefill.caches, listed)
        tick, number = tick + 1, number + 1
        idle_ticks = 0 if tally.peak_requests else idle_ticks + 1
        if idle_ticks >= TICKS:  # To the first window that has a request.
            number = max(number, int((min(now, stop) - start) / tick_seconds) - TICKS)
        if tick == len(ticks):
            ticks, earlier = np.zeros(2 * tick, TALLY), ticks
            for row in range(tick):
                ticks[row] = earlier[row]
