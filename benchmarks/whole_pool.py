"""A whole pool behind a router, replayed step by step: the truth for `benchmarks.sizing`.

It imports nothing of kvfill, and is written from the manual's rules. Its replicas step as Llama 3.1
8B did on an H200, cliffs included, with 2% noise, and hold their cache in blocks as vLLM does.
"""

import csv
import functools
import heapq
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np

ROUTERS = ("least-loaded", "round-robin", "session-hash")
SLOTS, BLOCK, BLOCKS, NOISE = 1024, 16, 988_160 // 16, 0.02
WINDOW, STRIDE = 60, 5  # in seconds
BAR_MS, BARS = 0.125, 1600  # of the histogram of the tokens' times
OF_REQUESTS = (
    "99 of requests"  # as a percentile: of each one's own mean, in the window where it ends
)


class Requests(NamedTuple):
    time: np.ndarray  # in order. Infinite for a turn that waits for another.
    prompt: np.ndarray
    output: np.ndarray
    session: np.ndarray
    follower: np.ndarray  # the turn that waits for this one, or -1
    delay: np.ndarray


@functools.cache
def step_table():
    """The measured contexts, and the milliseconds of each batch at each."""
    curves = defaultdict(dict)
    with (Path(__file__).parent / "data/h200-llama-8b-steps.csv").open() as file:
        for row in csv.DictReader(file):
            curves[int(row["context"])][int(row["batch"])] = float(row["tpot_ms"])
    batches, rows = np.arange(SLOTS + 1), []
    for _, curve in sorted(curves.items()):
        ms, last = np.interp(batches, list(curve), list(curve.values())), max(curve)
        if last < SLOTS:  # Beyond the measurements, each request adds its KV to a shorter context.
            ms[last:] = rows[-1][last:] + (ms[last] - rows[-1][last]) / last * batches[last:]
        rows.append(ms)
    contexts = sorted(curves)
    rows.append(rows[-1] + (rows[-1] - rows[-2]) / (contexts[-1] - contexts[-2]) * 3 * contexts[-1])
    return np.array([*contexts, 4 * contexts[-1]], float), np.array(rows).T.copy()


@numba.njit(cache=True)
def _hashed(session, replicas):
    """The one thing that has to be as in kvfill, or the two would have different luck."""
    golden = np.uint64(0x9E3779B97F4A7C15)
    weights = (np.arange(1, replicas + 1) + session * 65536).astype(np.uint64) * golden
    return ((weights ^ (weights >> np.uint64(32))) * golden).argmax()


@numba.njit(cache=True)
def routed(router, load, turn, session):
    """`turn` is the replica that got the request before."""
    replicas = len(load)
    if router == 2:
        return _hashed(session, replicas)
    here = (turn + 1) % replicas
    if router == 0:
        for offset in range(2, replicas + 1):
            if load[(turn + offset) % replicas] < load[here]:
                here = (turn + offset) % replicas
    return here


@numba.njit(cache=True)
def _replay(requests, replicas, router, contexts, table, seed, until, keeps_tokens):
    time, prompt, output, session, follower, delay = requests
    np.random.seed(seed)
    count = len(time)
    made, behind = np.zeros(count, np.int64), np.full(count, -1)
    sent, first, ended = np.full((3, count), np.inf)
    batch, size = np.zeros((replicas, SLOTS), np.int64), np.zeros(replicas, np.int64)
    head, tail, load = np.full(replicas, -1), np.full(replicas, -1), np.zeros(replicas, np.int64)
    step_ms, is_busy = np.zeros(replicas), np.zeros(replicas, np.bool_)
    parts = 1 if keeps_tokens else int(until / STRIDE) + 1
    bars, total_ms = np.zeros((parts, BARS), np.float32), np.zeros(parts)
    preempted, token_rows, token_times, usage = [0.0][:0], [0][:0], [0.0][:0], [(0.0, 0.0)]
    step_ends, turns = [(np.inf, 0)], [(np.inf, 0)]
    coming, turn = 0, -1
    while True:
        arrival = min(time[coming] if coming < count else np.inf, turns[0][0])
        now = min(arrival, step_ends[0][0])
        if now >= until:
            break
        if arrival <= step_ends[0][0]:
            if arrival == turns[0][0]:
                row = heapq.heappop(turns)[1]
            else:
                row, coming = coming, coming + 1
            here = routed(router, load, turn, session[row])
            turn, sent[row] = here, now
            load[here] += 1
            if head[here] < 0:
                head[here] = row
            else:
                behind[tail[here]] = row
            tail[here] = row
            if not is_busy[here]:  # Those that come at the same time begin together.
                is_busy[here] = True
                heapq.heappush(step_ends, (now, here))
            continue
        here = heapq.heappop(step_ends)[1]
        kept = blocks = tokens = timed = 0
        for place in range(size[here]):
            row = batch[here, place]
            made[row] += 1
            timed += made[row] > 1
            first[row] = min(first[row], now)
            if keeps_tokens:
                token_rows.append(row)
                token_times.append(now)
            if made[row] < output[row]:
                batch[here, kept] = row
                kept += 1
                tokens += prompt[row] + made[row]
                blocks += (prompt[row] + made[row] + BLOCK - 1) // BLOCK
            else:
                load[here], ended[row] = load[here] - 1, now
                if follower[row] >= 0:
                    heapq.heappush(turns, (now + delay[follower[row]], follower[row]))
        if not keeps_tokens:
            bars[int(now / STRIDE), min(int(step_ms[here] / BAR_MS), BARS - 1)] += timed
            total_ms[int(now / STRIDE)] += timed * step_ms[here]
        while blocks > BLOCKS:
            kept -= 1
            row = batch[here, kept]
            tokens -= prompt[row] + made[row]
            blocks -= (prompt[row] + made[row] + BLOCK - 1) // BLOCK
            if head[here] < 0:
                tail[here] = row
            behind[row], head[here] = head[here], row
            preempted.append(now)
        while head[here] >= 0 and kept < SLOTS:
            row = head[here]
            needed = (prompt[row] + made[row] + BLOCK - 1) // BLOCK
            if blocks + needed > BLOCKS:
                break
            batch[here, kept], head[here], behind[row] = row, behind[row], -1
            kept, blocks, tokens = kept + 1, blocks + needed, tokens + prompt[row] + made[row]
        size[here], is_busy[here] = kept, kept > 0
        if keeps_tokens:
            usage.append((now, blocks / BLOCKS))
        if kept:
            above = min(max(np.searchsorted(contexts, tokens / kept), 1), len(contexts) - 1)
            far = (tokens / kept - contexts[above - 1]) / (contexts[above] - contexts[above - 1])
            ms = table[kept, above - 1] + max(far, 0) * (
                table[kept, above] - table[kept, above - 1]
            )
            step_ms[here] = ms * (1 + NOISE * np.random.standard_normal())
            heapq.heappush(step_ends, (now + step_ms[here] / 1000, here))
    streams = np.array(token_rows), np.array(token_times), np.array(usage)
    return sent, (first, ended), made, np.array(preempted), bars, total_ms, streams


def replay_one(requests, until, seed):
    """On one replica, with each token's request and time, and the cache's use after each step."""
    sent, _, made, preempted, _, _, streams = _replay(
        requests, 1, 0, *step_table(), seed, until, True
    )
    return sent, made == requests.output, len(preempted), *streams


class Windows(NamedTuple):
    starts: np.ndarray
    ms: dict  # by the percentile: that or the mean, whichever is higher
    is_overrun: np.ndarray  # by a queue or by a preemption

    def worst_ms(self, percentile):
        return self.ms[percentile].max()

    def hold(self, target_ms, percentile, hour=None):
        fails = self.is_overrun | (self.ms[percentile] > target_ms)
        if hour is not None:
            fails &= self.starts // 3600 == hour
        return not fails.any()


def replay_pool(requests, replicas, router, until):
    sent, (first, ended), _, preempted, bars, total_ms, _ = _replay(
        requests, replicas, ROUTERS.index(router), *step_table(), replicas, until, False
    )
    parts = np.flatnonzero(total_ms).max() + 1
    windows = windows_of(bars[:parts], total_ms[:parts], preempted, requests, first, ended)
    first, sent = first[sent < np.inf], sent[sent < np.inf]
    has_a_queue = _counted(sent[first - sent > 1], parts) > 0.05 * _counted(sent, parts)
    return windows._replace(is_overrun=windows.is_overrun | has_a_queue)


def windows_of(bars, total_ms, preempted, requests, first, ended):
    used = np.flatnonzero(bars.any(axis=0)).max(initial=0) + 1
    tokens = np.cumsum(_of_windows(bars[:, :used]), axis=1)
    mean = _of_windows(total_ms) / tokens[:, -1].clip(1)
    p99 = ((tokens < 0.99 * tokens[:, -1:]).sum(axis=1) + 0.5) * BAR_MS
    starts = np.arange(len(mean)) * STRIDE
    ms = {None: mean, 99: np.maximum(mean, p99), OF_REQUESTS: np.zeros(len(mean))}
    rows = np.flatnonzero((ended < np.inf) & (requests.output > 1))
    rows = rows[np.argsort(ended[rows])]
    tpots = 1000 * (ended[rows] - first[rows]) / (requests.output[rows] - 1)
    for at, (low, high) in enumerate(np.searchsorted(ended[rows], np.c_[starts, starts + WINDOW])):
        if high > low:
            some = tpots[low:high]
            ms[OF_REQUESTS][at] = max(some.mean(), np.percentile(some, 99, method="inverted_cdf"))
    return Windows(starts, ms, _counted(preempted, len(bars)) > 0)


def _of_windows(values):
    sums = np.cumsum(values, axis=0, dtype=float)
    sums = np.concatenate([np.zeros_like(sums[:1]), sums])
    return sums[WINDOW // STRIDE :] - sums[: -WINDOW // STRIDE]


def _counted(times, parts):
    return _of_windows(np.bincount((times / STRIDE).astype(int), minlength=parts)[:parts])
