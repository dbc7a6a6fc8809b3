"""A simulated rank's prefix cache: the tokens that no request holds, in the order they were freed.

As in vLLM, a request's own tokens are freed first and its shortest prefix last, and whatever was
freed first is evicted first.
"""

from typing import Any

import numpy as np

from kvfill.measure.compiled import compiled
from kvfill.measure.inputs.prefixes import NO_PREFIX

# One stretch of it. Tokens that no other request begins with have a `prefix` below zero.
CACHED = np.dtype([(name, np.int64) for name in ("rank", "prefix", "copy", "tokens")])
# It is evicted this share at a time, since finding the oldest takes a scan.
EVICTED_AT_ONCE = 0.002


@compiled
def caches_of(ranks: Any, contents: Any, are_used: bool) -> Any:
    """Each holds the tokens of its stretches, by their prefix and their copy."""
    caches = [{(NO_PREFIX, 0): 0} for _ in range(len(ranks) if are_used else 1)]
    for row in range(len(contents)):
        each = contents[row]
        key = (each.prefix, each["copy"]) if each.prefix > NO_PREFIX else (NO_PREFIX, 1 + row)
        caches[each.rank][key] = each.tokens
        ranks[each.rank].cached += each.tokens
    return caches


@compiled
def contents_of(caches: Any, ranks: int) -> Any:
    count = 0
    for rank in range(ranks):
        count += len(caches[rank])
    contents, row = np.zeros(count, CACHED), 0
    for rank in range(ranks):
        for (prefix, copy), tokens in caches[rank].items():
            each, row = contents[row], row + 1
            each.rank, each.prefix, each["copy"], each.tokens = rank, prefix, copy, tokens
    return contents


@compiled
def key_of(prefixes: Any, prefix: Any, request: Any) -> tuple[Any, Any]:
    return np.int64(prefix), np.int64(0 if prefixes[prefix].is_common else request["copy"])


@compiled
def tokens_of(prefixes: Any, prefix: Any) -> int:
    return 0 if prefix == NO_PREFIX else int(prefixes[prefix].tokens)


@compiled
def evict(cache: Any, rank: Any, room: float) -> None:
    """Until it has no more tokens than that."""
    if rank.cached <= room:
        return
    excess, gone = rank.cached - int(max(0.0, room) * (1 - EVICTED_AT_ONCE)), [(0, 0)][:0]
    rank.cached -= excess
    for key, tokens in cache.items():
        if tokens > excess:
            cache[key] = tokens - excess
            break
        gone.append(key)
        excess -= tokens
    for key in gone:
        del cache[key]


@compiled
def take(cache: Any, rank: Any, prefixes: Any, request: Any, held: int) -> int:
    """Takes out a request's prefixes beyond the `held` tokens. Returns how many it has in all."""
    prefix, hit = np.int64(request.prefix), held
    while prefix != NO_PREFIX and prefixes[prefix].tokens > held:
        key, prefix = key_of(prefixes, prefix, request), np.int64(prefixes[prefix].parent)
        if key in cache:
            tokens = cache.pop(key)
            rank.cached -= tokens
            hit = max(hit, tokens_of(prefixes, prefix) + tokens)
    return hit


@compiled
def free(
    cache: Any, rank: Any, prefixes: Any, request: Any, row: int, holders: Any, place: int
) -> None:
    """Puts in the tokens of a request that has ended, but for those that another holds."""
    prefix = np.int64(request.prefix)
    own = request.prompt_len + request.output_len - tokens_of(prefixes, prefix)
    cache[np.int64(NO_PREFIX - 1 - row), np.int64(0)] = own
    rank.cached += own
    while prefix != NO_PREFIX:
        key, parent = key_of(prefixes, prefix, request), np.int64(prefixes[prefix].parent)
        if (place, key[0], key[1]) in holders:
            return
        tokens = prefixes[prefix].tokens - tokens_of(prefixes, parent)
        rank.cached += tokens - cache.pop(key, 0)
        cache[key], prefix = tokens, parent
