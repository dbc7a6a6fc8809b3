"""A simulated replica that also prefills, in chunks and within a token budget, as vLLM does.

Its steps are taken one by one for as long as a prompt is being computed. Such a request stands
among the running ones, with no end in sight. In a pipeline, a step has a chunk for each stage.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from kvfill.measure.compiled import compiled
from kvfill.measure.sizing import prefix_cache, scheduler
from kvfill.measure.sizing.scheduler import NOBODY, ROUNDING, Pool, Rules, interpolated

RANK = np.dtype(
    [
        *((name, np.int64) for name in ("open", "cached")),
        *((name, np.float64) for name in ("tokens", "attention")),  # in the step being planned
    ]
)


class Costs(NamedTuple):
    """What the compiled code needs of a `ReplicaModel` that prefills."""

    token_budget: int
    longest_chunk: int
    block_size: int
    stages: int
    tokens_per_step: float
    sizes: Any
    by_size: Any
    contexts: Any
    by_context: Any


class Prefill(NamedTuple):
    costs: Costs
    ranks: Any  # of all replicas
    caches: Any  # each rank's prefix cache


@compiled
def rank_for(ranks: Any, first: int, count: int, row: int) -> int:
    """vLLM takes the one with the fewest requests, whatever its prefix cache holds."""
    chosen = row % count
    for rank in range(count):
        if ranks[first + rank].open < ranks[first + chosen].open:
            chosen = rank
    return chosen


@compiled
def end(pool: Pool, prefill: Prefill, index: int, row: int, rules: Rules) -> None:
    """After the scheduler has let go of this request."""
    place, request = index * rules.ranks + pool.progress[row].rank, pool.arrivals[row]
    rank, cache = prefill.ranks[place], prefill.caches[place]
    rank.open -= 1
    if len(pool.prefixes):
        prefix_cache.free(cache, rank, pool.prefixes, request, row, pool.holders, place)
        prefix_cache.evict(cache, rank, _room(pool.replicas[index], rules))


@compiled
def advance(pool: Pool, prefill: Prefill, index: int, rules: Rules) -> None:
    """Ends a step that is over, plans the next, and works out when something next happens."""
    replica = pool.replicas[index]
    if replica.clock >= replica.step_ends - ROUNDING:
        _give_first_tokens(pool, index)
        has_work = replica.prefilling > 0 or replica.first_waiting != NOBODY
        if has_work and not scheduler.must_stop_one(pool, index, rules):
            _begin_step(pool, prefill, index, rules)
    scheduler.set_due(pool, index, rules)


@compiled
def _begin_step(pool: Pool, prefill: Prefill, index: int, rules: Rules) -> None:
    replica, per_step = pool.replicas[index], prefill.costs.tokens_per_step
    begins = math.ceil(replica.clock / per_step - ROUNDING) * per_step
    if begins > replica.clock + ROUNDING * per_step:
        replica.step_ends = begins  # A new request waits for the step that is under way.
        return
    seconds = _plan_chunks(pool, prefill, index, rules)
    if replica.prefilling:
        batch = replica.running
        pace = interpolated(pool.contexts, pool.paces[batch], replica.contexts / batch)
        replica.pace, replica.step_ends = pace + seconds / per_step, replica.clock + per_step
        replica.chunks_end = replica.now + replica.pace * per_step


@compiled
def _room(replica: Any, rules: Rules) -> float:
    """For each rank's tokens that no request holds."""
    room: float = (rules.cache_tokens - replica.cached) / rules.ranks
    return room


@compiled
def _give_first_tokens(pool: Pool, index: int) -> None:
    replica, running = pool.replicas[index], pool.running[index]
    for place in range(replica.prefilling - 1, -1, -1):
        row = running[place]
        its = pool.progress[row]
        if not its.uncached:
            its.began = min(its.began, replica.now)
            its.last_clock = replica.clock + pool.arrivals[row].output_len - its.made - 1
            replica.prefilling -= 1
            replica.contexts += 1
            replica.cached += 1
            scheduler.take_out(replica, running, place)
            scheduler.put_in(pool.progress, replica, running, row)


@compiled
def _plan_chunks(pool: Pool, prefill: Prefill, index: int, rules: Rules) -> float:
    """Returns the seconds that they add to the step. Ranks step together."""
    replica, costs, first = pool.replicas[index], prefill.costs, index * rules.ranks
    for place in range(first, first + rules.ranks):
        prefill.ranks[place].tokens = prefill.ranks[place].attention = 0.0
    decoding = (replica.running - replica.prefilling) // rules.ranks
    budget = max(1, costs.stages * costs.token_budget - decoding)
    for at in range(replica.prefilling):
        _add_chunk(pool, prefill, first, pool.running[index, at], budget)
    before, row = NOBODY, replica.first_waiting
    # It looks past a request whose rank has no budget left, but not at a whole long queue.
    passes = 4 * (rules.ranks - 1)
    while row != NOBODY and replica.running < rules.slots:
        its = pool.progress[row]
        if prefill.ranks[first + its.rank].tokens >= budget:
            if not passes:
                break
            before, passes = row, passes - 1
        elif _admit(pool, prefill, index, row, rules):
            scheduler.stop_waiting(pool.progress, replica, row, before)
            _add_chunk(pool, prefill, first, row, budget)
        else:
            break
        row = its.next_waiting
    return _seconds_of(prefill.ranks[first : first + rules.ranks], replica, costs)


@compiled
def _seconds_of(ranks: Any, replica: Any, costs: Costs) -> float:
    """Chunks follow each other through the stages, so only a longer one takes time to fill them."""
    seconds, stage_s = 0.0, 0.0
    for rank in ranks:
        if rank.tokens:
            chunks = min(max(1.0, rank.tokens / costs.longest_chunk), costs.stages)
            products = chunks * interpolated(costs.sizes, costs.by_size, rank.tokens / chunks)
            each_stage = (products + rank.attention) / costs.stages
            seconds, stage_s = max(seconds, each_stage), max(stage_s, each_stage / chunks)
    before = replica.stage_s if replica.now <= replica.chunks_end + ROUNDING else 0.0
    replica.stage_s = stage_s
    return float(seconds + (costs.stages - 1) * max(0.0, stage_s - before))


@compiled
def _admit(pool: Pool, prefill: Prefill, index: int, row: int, rules: Rules) -> bool:
    replica, request, its = pool.replicas[index], pool.arrivals[row], pool.progress[row]
    place, room = index * rules.ranks + its.rank, _room(replica, rules)
    hit = scheduler.reserve(pool, index, row, rules)
    if hit == NOBODY:
        return False
    if len(pool.prefixes):
        rank, cache = prefill.ranks[place], prefill.caches[place]
        prefix_cache.evict(cache, rank, room)
        hit = prefix_cache.take(cache, rank, pool.prefixes, request, hit)
        prefix_cache.evict(cache, rank, _room(replica, rules))
    context, block = request.prompt_len + int(its.made), prefill.costs.block_size
    its.hit = min(hit, context - 1) // block * block
    its.uncached, its.last_clock = min(its.uncached, context - its.hit), np.inf
    replica.prefilling += 1
    scheduler.put_in(pool.progress, replica, pool.running[index], row)
    return True


@compiled
def _add_chunk(pool: Pool, prefill: Prefill, first: int, row: int, budget: int) -> None:
    its, costs = pool.progress[row], prefill.costs
    rank = prefill.ranks[first + its.rank]
    chunk = max(0, min(its.uncached, costs.stages * costs.longest_chunk, budget - int(rank.tokens)))
    context = pool.arrivals[row].prompt_len + its.made - its.uncached + chunk / 2
    rank.tokens += chunk
    rank.attention += chunk * interpolated(costs.contexts, costs.by_context, context)
    its.uncached -= chunk
