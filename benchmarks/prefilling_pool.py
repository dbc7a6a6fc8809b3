"""A whole pool whose replicas also prefill, replayed step by step and block by block.

Like `whole_pool`, it imports nothing of kvfill. Its cost of prefill is fitted to the first tokens
of Llama 3.1 8B on an H200: 6,990 ms for 32 prompts of 8k tokens, and 14,664 ms for 12 of 32k.
"""

import heapq
import math
from typing import NamedTuple

import numba
import numpy as np

from benchmarks import whole_pool
from benchmarks.whole_pool import BAR_MS, NOISE, ROUTERS, SLOTS, STRIDE, WINDOW, routed, step_table

BUDGET, BLOCK = 8192, 128
BLOCKS = 988_160 // BLOCK
# A few tokens more cost a step nothing, as it reads the weights anyway.
TOKEN_MS, PAIR_MS, FREE_MS = 0.0232, 0.863e-6, 3.0
# Before a request reaches the engine.
FRONT_END_MS, FRONT_END_TOKEN_MS = 4.0, 0.0002
BARS = 8000
FREE = BLOCKS  # the place of each replica's list of free blocks


class Prompts(NamedTuple):
    keys: np.ndarray  # of each whole block, with all that comes before it
    first_key: np.ndarray  # of each request
    uncached: np.ndarray  # the most of its tokens that are computed


def alone_ms(prompt):
    return (
        prompt * (TOKEN_MS + PAIR_MS * prompt / 2) + 6 * math.ceil(prompt / BUDGET) + FRONT_END_MS
    )


@numba.njit(cache=True)
def _unlink(older, newer, block):
    newer[older[block]], older[newer[block]] = newer[block], older[block]
    older[FREE + 1] -= 1  # how many are free


@numba.njit(cache=True)
def _release(older, newer, holders, blocks):
    for block in blocks[::-1]:
        holders[block] -= 1
        if not holders[block]:
            older[block], newer[block] = older[FREE], FREE
            newer[older[FREE]] = older[FREE] = block
            older[FREE + 1] += 1


@numba.njit(cache=True)
def _replay(requests, prompts, replicas, router, contexts, table, seed, until, keeps_tokens):
    time, prompt, output, session, follower, delay = requests
    keys, first_key, uncached = prompts
    np.random.seed(seed)
    count = len(time)
    made, done, hit = (
        np.zeros(count, np.int64),
        np.zeros(count, np.int64),
        np.zeros(count, np.int64),
    )
    sent, first, ended = np.full((3, count), np.inf)
    start = np.append(0, np.cumsum((prompt + output) // BLOCK + 1))
    tables, held = np.zeros(start[-1], np.int32), np.zeros(count, np.int64)
    older, newer = np.zeros((2, replicas, BLOCKS + 2), np.int32)
    for block in range(BLOCKS + 1):
        older[:, block], newer[:, block] = (block - 1) % (BLOCKS + 1), (block + 1) % (BLOCKS + 1)
    older[:, FREE + 1] = BLOCKS
    holders, key_of = np.zeros((replicas, BLOCKS), np.int32), np.full((replicas, BLOCKS), -1)
    block_of = [{-1: -1} for _ in range(replicas)]
    running, waiting = [[0][:0] for _ in range(replicas)], [[0][:0] for _ in range(replicas)]
    is_in_step, load = np.zeros(count, np.bool_), np.zeros(replicas, np.int64)
    step_ms, is_busy = np.zeros(replicas), np.zeros(replicas, np.bool_)
    parts = 1 if keeps_tokens else int(until / STRIDE) + 1
    bars, total_ms = np.zeros((parts, BARS), np.float32), np.zeros(parts)
    preempted, token_rows, token_times = [0.0][:0], [0][:0], [0.0][:0]
    step_ends, turns, coming, turn = [(np.inf, 0)], [(np.inf, 0)], 0, -1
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
            waiting[here].append(row)
            if not is_busy[here]:
                is_busy[here] = True
                heapq.heappush(step_ends, (now, here))
            continue
        here = heapq.heappop(step_ends)[1]
        before, after, refs, cache = older[here], newer[here], holders[here], block_of[here]
        batch, queue, kept, timed = running[here], waiting[here], 0, 0
        for row in batch:
            if is_in_step[row] and done[row] == prompt[row] + made[row]:
                made[row] += 1
                timed += made[row] > 1
                first[row] = min(first[row], now)
                if keeps_tokens:
                    token_rows.append(row)
                    token_times.append(now)
            is_in_step[row] = False
            if made[row] < output[row]:
                batch[kept], kept = row, kept + 1
                continue
            _release(before, after, refs, tables[start[row] : start[row] + held[row]])
            load[here], ended[row] = load[here] - 1, now
            if follower[row] >= 0:
                heapq.heappush(turns, (now + delay[follower[row]], follower[row]))
        del batch[kept:]
        if not keeps_tokens:
            bars[int(now / STRIDE), min(int(step_ms[here] / BAR_MS), BARS - 1)] += timed
            total_ms[int(now / STRIDE)] += timed * step_ms[here]
        budget, place, tokens, pairs, may_admit = BUDGET, 0, 0, 0.0, True
        while budget and (place < len(batch) or (queue and may_admit and place < SLOTS)):
            if place == len(batch):
                row, found, idle = queue[0], 0, 0
                length, own = prompt[row] + made[row], tables[start[row] : start[row + 1]]
                while found < (prompt[row] - 1) // BLOCK and keys[first_key[row] + found] in cache:
                    own[found] = cache[keys[first_key[row] + found]]
                    idle, found = idle + (not refs[own[found]]), found + 1
                if -(-length // BLOCK) - found > before[FREE + 1] - idle:
                    break
                for block in own[:found]:
                    if not refs[block]:
                        _unlink(before, after, block)
                    refs[block] += 1
                held[row], hit[row] = found, found * BLOCK
                done[row] = max(hit[row], 0 if made[row] else length - uncached[row])
                batch.append(queue.pop(0))
            row = batch[place]
            chunk = min(budget, prompt[row] + made[row] - done[row])
            needed = -(-(done[row] + chunk) // BLOCK) - held[row]
            while needed > before[FREE + 1] and place < len(batch):
                last, may_admit = batch.pop(), False
                _release(before, after, refs, tables[start[last] : start[last] + held[last]])
                queue.insert(0, last)
                preempted.append(now)
            if place == len(batch):
                break
            for _ in range(needed):
                block = after[FREE]
                _unlink(before, after, block)
                if cache.get(key_of[here, block], -2) == block:
                    del cache[key_of[here, block]]
                tables[start[row] + held[row]], refs[block], key_of[here, block] = block, 1, -2
                held[row] += 1
            newly = held[row] - needed - 1 if chunk > 1 or needed > 1 else held[row] - 1
            for column in range(max(0, newly), min(prompt[row], done[row] + chunk) // BLOCK):
                block, key = tables[start[row] + column], keys[first_key[row] + column]
                cache[key], key_of[here, block] = block, key
            pairs += (chunk - 1) * (done[row] + chunk / 2)
            done[row] += chunk
            is_in_step[row], tokens = True, tokens + done[row]
            budget, place = budget - chunk, place + 1
        is_busy[here] = place > 0
        if place:
            above = min(max(np.searchsorted(contexts, tokens / place), 1), len(contexts) - 1)
            far = (tokens / place - contexts[above - 1]) / (contexts[above] - contexts[above - 1])
            low, high = table[place, above - 1], table[place, above]
            ms = low + max(far, 0) * (high - low) + PAIR_MS * pairs
            ms += max(0.0, TOKEN_MS * (BUDGET - budget - place) - FREE_MS)
            step_ms[here] = ms * (1 + NOISE * np.random.standard_normal())
            heapq.heappush(step_ends, (now + step_ms[here] / 1000, here))
    streams = np.array(token_rows), np.array(token_times)
    return sent, (first, ended), made, hit, np.array(preempted), bars, total_ms, streams


def front_end_seconds(prompt):
    return (FRONT_END_MS + FRONT_END_TOKEN_MS * prompt) / 1000


def replay_one(requests, prompts, until, seed):
    """On one replica, with each request's prefix hit, and each token's request and time."""
    sent, _, made, hit, preempted, _, _, (row, when) = _replay(
        requests, prompts, 1, 0, *step_table(), seed, until, True
    )
    when += front_end_seconds(requests.prompt[row])
    return sent, made == requests.output, hit, preempted, row, when


class Windows(NamedTuple):
    of_tokens: whole_pool.Windows
    first_ms: dict  # by the percentile

    def hold(self, target_ms, percentile, hour=None):
        """`target_ms` are those for a token and for the first."""
        is_late = self.first_ms[percentile] > target_ms[1]
        windows = self.of_tokens._replace(is_overrun=self.of_tokens.is_overrun | is_late)
        return windows.hold(target_ms[0] or np.inf, percentile, hour)

    def worst_ms(self, percentile):
        return self.first_ms[percentile].max()


def replay_pool(requests, prompts, replicas, router, until):
    sent, (first, ended), _, _, preempted, bars, total_ms, _ = _replay(
        requests, prompts, replicas, ROUTERS.index(router), *step_table(), replicas, until, False
    )
    order = np.argsort(sent)[: np.count_nonzero(sent < np.inf)]
    parts = max(np.flatnonzero(total_ms).max(initial=0), int(sent[order[-1]] / STRIDE), 11) + 1
    of_tokens = whole_pool.windows_of(
        bars[:parts], total_ms[:parts], preempted, requests, first, ended
    )
    waits = 1000 * (np.minimum(first, until) - sent + front_end_seconds(requests.prompt))[order]
    first_ms = {each: np.zeros(len(of_tokens.starts)) for each in (None, 99)}
    for at, start in enumerate(of_tokens.starts):
        low, high = np.searchsorted(sent[order], [start, start + WINDOW])
        for percentile, least in ((None, 20), (99, 200)) if high > low else ():
            some = waits[max(0, min(low, high - least)) : max(high, least)]
            tail = np.percentile(some, percentile or 0, method="inverted_cdf")
            first_ms[percentile][at] = max(some.mean(), tail)
    return Windows(of_tokens, first_ms | {whole_pool.OF_REQUESTS: first_ms[99]})
