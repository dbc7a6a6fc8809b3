"""One simulated replica, which admits, decodes and preempts as vLLM's scheduler does.

It does not take steps one by one. All its running requests gain tokens at one pace, on one clock
that counts tokens, until something happens. numba compiles this, so the state lies in arrays.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from kvfill.measure.compiled import compiled
from kvfill.measure.inputs.prefixes import NO_PREFIX
from kvfill.measure.sizing.latency import BUCKET
from kvfill.measure.sizing.prefill import EVERY_TOKEN
from kvfill.measure.sizing.prefix_cache import key_of
from kvfill.measure.sizing.slo import WAIT_TOKENS

NOBODY = -1
# Contexts grow, so the pace is worked out anew after at most so many tokens.
TOKENS_AT_ONE_PACE = 64
# Times are counted in so many buckets on either side of the target.
BUCKETS = 300
ROUNDING = 1e-6
REPLICA = np.dtype(
    [
        *((name, np.float64) for name in ("now", "clock", "until", "pace", "contexts", "cached")),
        *((name, np.int64) for name in ("running", "first_waiting", "last_waiting")),
        # How many of the running are being prefilled, and the clock when a step of that is over.
        ("prefilling", np.int64),
        ("step_ends", np.float64),
        # How long a chunk of that step takes on one stage of a pipeline, and the time of its end.
        *((name, np.float64) for name in ("stage_s", "chunks_end")),
        # Since the first window began. `excess` is its tokens' time beyond `Rules.usual_pace`.
        *((name, np.float64) for name in ("excess", "peak_requests", "peak_cache")),
    ]
)
PROGRESS = np.dtype(
    [
        *((name, np.float64) for name in ("arrived", "began", "ended", "made", "last_clock")),
        *((name, np.int64) for name in ("replica", "next_waiting", "next_turn", "tick")),
        # With prefill. `uncached` are its tokens that are yet to be computed, at most.
        *((name, np.int32) for name in ("rank", "uncached", "hit")),
    ]
)


class Rules(NamedTuple):
    """All the numbers that stay the same in one simulation."""

    slots: int
    most_open: float
    cache_tokens: float
    tokens_per_request: float
    target: float
    of_requests: bool
    allowed_wait: float
    usual_pace: float
    prefills: bool
    # With prefill, the data-parallel ranks of a replica. Those that do not step together are each
    # simulated as a replica of one rank, and `apart` of them lie behind one front end.
    ranks: int
    apart: int


class Pool(NamedTuple):
    arrivals: Any
    progress: Any  # of each request
    replicas: Any
    running: Any  # each replica's requests, the next to end last
    open: Any  # how many each replica has, waiting ones too
    due: Any  # when something next happens on each
    paces: Any  # by the batch, and by the mean context
    contexts: Any
    prefixes: Any
    holders: Any  # by rank, prefix and copy: the requests and longer prefixes that hold it
    ticks: Any  # a tally for each part of a window
    histogram: Any  # of this tick's times


@compiled
def count_times(histogram: Any, tally: Any, rules: Rules, seconds: float, count: float) -> None:
    tally.times += count
    tally.total_s += count * seconds
    bucket = math.ceil(math.log(seconds / rules.target) / BUCKET - ROUNDING) + BUCKETS - 1
    histogram[min(max(bucket, 0), 2 * BUCKETS - 1)] += count


@compiled
def decode_until(replica: Any, now: float, histogram: Any, tally: Any, rules: Rules) -> None:
    if replica.running:
        gained = (now - replica.now) / replica.pace
        tokens = gained * (replica.running - replica.prefilling)
        replica.clock += gained
        replica.contexts += tokens
        replica.cached += tokens
        tally.tokens += tokens
        if not rules.of_requests:
            count_times(histogram, tally, rules, replica.pace, tokens)
        replica.excess += tokens * max(replica.pace - rules.usual_pace, ROUNDING * replica.pace)
        replica.peak_cache = max(replica.peak_cache, replica.cached / rules.cache_tokens)
        tally.peak_cache = max(tally.peak_cache, replica.cached / rules.cache_tokens)
    replica.now = now


@compiled
def interpolated(places: Any, values: Any, place: float) -> float:
    """Unlike `np.interp`, it goes on straight beyond both ends."""
    upper = 1
    while upper < len(places) - 1 and places[upper] < place:
        upper += 1
    share = (place - places[upper - 1]) / (places[upper] - places[upper - 1])
    value: float = values[upper - 1] * (1 - share) + values[upper] * share
    return value


@compiled
def hold(prefixes: Any, holders: Any, index: int, request: Any, change: int) -> int:
    """Takes a request's prefixes, or lets go of them. Returns the tokens that others hold."""
    prefix = np.int64(request.prefix)
    while prefix != NO_PREFIX:
        key = (index, *key_of(prefixes, prefix, request))
        before = holders.setdefault(key, 0)
        if before + change:
            holders[key] = before + change
        else:
            del holders[key]
        if before and before + change:
            return int(prefixes[prefix].tokens)
        prefix = np.int64(prefixes[prefix].parent)
    return 0


@compiled
def wait(progress: Any, replica: Any, row: int, goes_first: bool) -> None:
    progress[row].next_waiting = replica.first_waiting if goes_first else NOBODY
    if replica.first_waiting == NOBODY:
        replica.first_waiting = replica.last_waiting = row
    elif goes_first:
        replica.first_waiting = row
    else:
        progress[replica.last_waiting].next_waiting = row
        replica.last_waiting = row


@compiled
def stop_waiting(progress: Any, replica: Any, row: int, before: int) -> None:
    if before == NOBODY:
        replica.first_waiting = progress[row].next_waiting
    else:
        progress[before].next_waiting = progress[row].next_waiting
    if replica.last_waiting == row:
        replica.last_waiting = before


@compiled
def put_in(progress: Any, replica: Any, running: Any, row: int) -> None:
    place = replica.running
    while place and progress[running[place - 1]].last_clock < progress[row].last_clock:
        running[place] = running[place - 1]
        place -= 1
    running[place] = row
    replica.running += 1


@compiled
def take_out(replica: Any, running: Any, place: int) -> None:
    replica.running -= 1
    for other in range(place, replica.running):
        running[other] = running[other + 1]


@compiled
def must_stop_one(pool: Pool, index: int, rules: Rules) -> bool:
    """Whether a request is done, or the cache is full."""
    replica = pool.replicas[index]
    if not replica.running:
        return False
    last_clock = pool.progress[pool.running[index, replica.running - 1]].last_clock
    is_full = replica.running > 1 and replica.cached >= rules.cache_tokens - ROUNDING
    return bool(is_full or last_clock <= replica.clock + ROUNDING)


@compiled
def stop_one(pool: Pool, index: int, tally: Any, rules: Rules) -> int:
    """Ends a request that is done, or else preempts the newest if the cache is full.

    Returns the one that ended.
    """
    if not must_stop_one(pool, index, rules):
        return NOBODY
    replica, running, progress = pool.replicas[index], pool.running[index], pool.progress
    place = replica.running - 1
    has_ended = progress[running[place]].last_clock <= replica.clock + ROUNDING
    if not has_ended:
        for other in range(replica.running):
            if progress[running[other]].arrived > progress[running[place]].arrived:
                place = other
    row = running[place]
    request, its = pool.arrivals[row], progress[row]
    take_out(replica, running, place)
    if place < replica.prefilling:
        replica.prefilling -= 1
    else:
        its.made = request.output_len - max(0.0, its.last_clock - replica.clock)
    context = request.prompt_len + its.made
    replica.contexts -= context
    replica.cached -= context + rules.tokens_per_request
    if len(pool.prefixes):
        rank = index * rules.ranks + its.rank
        replica.cached += hold(pool.prefixes, pool.holders, rank, request, -1)
    if not has_ended:
        tally.preemptions += 1
        its.uncached = EVERY_TOKEN
        wait(progress, replica, row, True)
        return NOBODY
    its.ended = replica.now
    pool.open[index] -= 1
    if rules.of_requests and request.output_len > 1:
        seconds = (its.ended - its.began) / (its.made - rules.prefills)
        count_times(pool.histogram, tally, rules, seconds, 1.0)
    return int(row)


@compiled
def reserve(pool: Pool, index: int, row: int, rules: Rules) -> int:
    """Gives a request its cache. Returns the tokens that others hold, or NOBODY for no room."""
    replica, request, its = pool.replicas[index], pool.arrivals[row], pool.progress[row]
    context, rank, held = request.prompt_len + its.made, index * rules.ranks + its.rank, 0
    if len(pool.prefixes):
        held = hold(pool.prefixes, pool.holders, rank, request, 1)
    needed = context + rules.tokens_per_request - held
    # With room for one more token each, or it would be preempted at once.
    if replica.running and replica.cached + needed + replica.running > rules.cache_tokens:
        if len(pool.prefixes):
            hold(pool.prefixes, pool.holders, rank, request, -1)
        return NOBODY
    replica.contexts += context
    replica.cached += needed
    return held


@compiled
def admit(pool: Pool, index: int, rules: Rules) -> None:
    """Starts the waiting requests that fit, with their prompts filled."""
    replica, progress = pool.replicas[index], pool.progress
    while replica.first_waiting != NOBODY and replica.running < rules.slots:
        row = replica.first_waiting
        its = progress[row]
        if reserve(pool, index, row, rules) == NOBODY:
            break
        stop_waiting(progress, replica, row, NOBODY)
        if its.began == np.inf:
            its.began = replica.now
            allowed = max(rules.allowed_wait, WAIT_TOKENS * replica.pace)
            pool.ticks[its.tick].queued += its.began - its.arrived > allowed
        its.last_clock = replica.clock + pool.arrivals[row].output_len - its.made
        put_in(progress, replica, pool.running[index], row)
    set_due(pool, index, rules)


@compiled
def set_due(pool: Pool, index: int, rules: Rules) -> None:
    """Works out the pace until something next happens. A step with prefill keeps its own."""
    replica = pool.replicas[index]
    batch, decoding = replica.running, replica.running - replica.prefilling
    if not batch:
        replica.clock = replica.contexts = replica.cached = replica.step_ends = 0.0
        pool.due[index] = np.inf
        return
    last_clock = pool.progress[pool.running[index, batch - 1]].last_clock
    gain = min(last_clock - replica.clock, TOKENS_AT_ONE_PACE)
    if batch > 1:
        gain = min(gain, (rules.cache_tokens - replica.cached) / max(decoding, ROUNDING))
    gain = max(gain, 0.0)
    if replica.clock < replica.step_ends - ROUNDING:
        gain = min(gain, replica.step_ends - replica.clock)
    else:
        context = replica.contexts / batch + gain / 2
        replica.pace = interpolated(pool.contexts, pool.paces[batch], context)
    replica.until = replica.clock + gain
    pool.due[index] = replica.now + gain * replica.pace
