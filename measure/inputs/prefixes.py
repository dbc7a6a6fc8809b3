"""The beginnings that a trace's prompts have in common, as a tree."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.inputs.trace_table import Trace

Prefixes: TypeAlias = NDArray[np.void]  # of PREFIX
NO_PREFIX = -1
MANY_BLOCKS = 300_000  # For fewer, it takes longer to compile the loop than to run it.
PREFIX = np.dtype(
    [
        ("parent", np.int32),  # the next shorter one
        ("tokens", np.int32),  # from the start of the prompt
        ("is_shared", np.bool_),  # by several requests
        ("is_common", np.bool_),  # Several sessions begin with it, so new ones would too.
    ]
)


def prefixes_of(trace: Trace) -> tuple[Prefixes, NDArray[np.int32] | int]:
    """The tree, by the block IDs, and the longest prefix that each request shares with another."""
    requests = trace.requests
    if not (trace.block_size and requests["num_ids"].any()):
        return np.zeros(0, PREFIX), NO_PREFIX
    whole_blocks = np.minimum(requests["num_ids"], requests["prompt_len"] // trace.block_size)
    columns = requests["first_id"], whole_blocks, requests["scope"], requests["session"]
    tree, leaves = np.zeros(2 * len(trace), PREFIX), np.zeros(len(trace), np.int32)
    rows = np.stack(columns, axis=1).astype(np.int64)
    grow = _grow if whole_blocks.sum() < MANY_BLOCKS else _compiled_grow()
    tree = tree[: grow(tree, leaves, rows, trace.block_ids)].copy()
    tree["tokens"] *= trace.block_size
    if not len(tree):
        return tree, NO_PREFIX
    # What only one request has needs no keeping track of.
    is_its_own = (leaves != NO_PREFIX) & ~tree["is_shared"][leaves]
    return tree, np.where(is_its_own, tree["parent"][leaves], leaves)


def prefixes_held(tree: Prefixes, prefix: int, copy: int) -> Iterator[tuple[tuple[int, int], int]]:
    """What tells each prefix of a request from all others, and its tokens; the longest first."""
    while prefix != NO_PREFIX:
        parent, tokens, _, is_common = tree[prefix].tolist()
        yield (prefix, 0 if is_common else copy), tokens
        prefix = parent


@functools.cache
def _compiled_grow() -> Callable[..., int]:
    from kvfill.measure.compiled import compiled

    return compiled(_grow)


def _grow(tree: Any, leaves: Any, rows: Any, ids: Any) -> int:
    """Fills in the tree, with blocks for its `tokens`, and each row's leaf. Returns its size."""
    owners = np.zeros(len(tree), np.int64)  # a request that has the prefix
    children: Any = {(-1, -1): -1}  # by the parent, and the next ID. A scope's root is below zero.
    size = 0
    for row in range(len(rows)):
        first, count, scope, session = rows[row]
        above, depth = -1 - scope, 0
        while depth < count:
            key = (above, np.int64(ids[first + depth]))
            if key not in children:
                tree[size]["parent"], tree[size]["tokens"] = max(above, NO_PREFIX), count
                children[key], owners[size] = size, row
                above, size = size, size + 1
                break
            node = children[key]
            its_first, _, _, its_session = rows[owners[node]]
            end = min(count, tree[node]["tokens"])
            while depth < end and ids[first + depth] == ids[its_first + depth]:
                depth += 1
            if (
                depth < tree[node]["tokens"]
            ):  # They part within it, so its first half becomes a node.
                tree[size] = tree[node]
                tree[size]["tokens"], tree[node]["parent"], owners[size] = depth, size, owners[node]
                children[key] = size
                children[size, np.int64(ids[its_first + depth])] = node
                node, size = size, size + 1
            tree[node]["is_shared"] = True
            tree[node]["is_common"] |= session != its_session
            above = node
        leaves[row] = max(above, NO_PREFIX)
    return size
