"""The fills that leave a real replica's prefix cache as the simulation has it, oldest first.

Only the prefixes that the trial asks for need their own tokens. The rest just takes up its room,
so that the engine evicts when it would have.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.inputs.arrivals import Arrivals
from kvfill.measure.inputs.prefixes import NO_PREFIX, Prefixes, prefixes_held
from kvfill.measure.sizing.simulation import WarmStart

Key = tuple[int, int]  # of a prefix and a copy
NO_REQUEST = -1


class Filled(NamedTuple):
    rank: int
    like: int  # the request whose prompt it begins as, if any
    tokens: int


def fills_of(arrivals: Arrivals, warm: WarmStart, num_warm: int, tree: Prefixes) -> list[Filled]:
    """The first `num_warm` requests are in flight already."""
    fills: list[Filled] = []
    for rank in np.unique(warm.ranks).tolist():
        rows = np.flatnonzero(warm.ranks == rank).tolist()
        paths = {
            row: [
                key for key, _ in prefixes_held(tree, *arrivals[["prefix", "copy"]][row].tolist())
            ]
            for row in rows
        }
        is_filled = (np.arange(len(arrivals)) < num_warm) & (np.asarray(warm.uncached) == 1)
        cached = warm.cached[warm.cached["rank"] == rank]
        fills += (Filled(rank, *fill) for fill in _of_a_rank(cached, paths, is_filled, tree))
    return fills


def _of_a_rank(
    cached: NDArray[np.void],
    paths: dict[int, list[Key]],
    is_filled: NDArray[np.bool_],
    tree: Prefixes,
) -> Iterator[tuple[int, int]]:
    """Each request's prefixes are in its path, the longest first."""
    stretches = {(prefix, copy): tokens for _, prefix, copy, tokens in cached.tolist()}
    held = {key for row, path in paths.items() if is_filled[row] for key in path}
    askers: dict[Key, int] = {}
    # A windowed or recurrent layer can go on only from where a fill has ended.
    hits: dict[Key, int] = {}
    for row, path in paths.items():
        found = [key for key in path if key in stretches or key in held]
        askers |= dict.fromkeys(found, row)
        if found and not is_filled[row]:
            hits[found[0]] = row
    others, has_begun, before = 0, False, NO_PREFIX
    for key, tokens in stretches.items():
        if key not in askers:
            # What is older than all that is asked for would be evicted as an empty block is.
            others, before = others + tokens * has_begun, NO_PREFIX
            continue
        parent = int(tree[key[0]]["parent"])
        if others:
            yield NO_REQUEST, others
        if key in hits or before != key[0]:  # Otherwise it came with the longer one before it.
            yield askers[key], tokens + (0 if parent == NO_PREFIX else int(tree[parent]["tokens"]))
        others, has_begun, before = 0, True, parent
    if others:
        yield NO_REQUEST, others
    yield from ((row, int(tree[key[0]]["tokens"])) for key, row in hits.items() if key in held)
