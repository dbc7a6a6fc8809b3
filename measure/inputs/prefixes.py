"""The beginnings that a trace's prompts have in common, as a tree."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.inputs.trace_table import Trace

Prefixes: TypeAlias = NDArray[np.void]  # of PREFIX
NO_PREFIX = -1
PREFIX = np.dtype(
    [
        ("parent", np.int32),  # the next shorter one
        ("tokens", np.int32),  # from the start of the prompt
        ("is_common", np.bool_),  # Several sessions begin with it, so new ones would too.
    ]
)


def prefixes_of(trace: Trace) -> tuple[Prefixes, NDArray[np.int32] | int]:
    """The tree, by the block IDs, and each request's longest prefix in it."""
    requests = trace.requests
    if not (trace.block_size and requests["num_ids"].any()):
        return np.zeros(0, PREFIX), NO_PREFIX
    from kvfill.measure.inputs.radix import grow  # numba is slow to import.

    whole_blocks = np.minimum(requests["num_ids"], requests["prompt_len"] // trace.block_size)
    columns = requests["first_id"], whole_blocks, requests["scope"], requests["session"]
    tree, leaves = np.zeros(2 * len(trace), PREFIX), np.zeros(len(trace), np.int32)
    rows = np.stack(columns, axis=1).astype(np.int64)
    tree = tree[: grow(tree, leaves, rows, trace.block_ids)].copy()
    tree["tokens"] *= trace.block_size
    return tree, leaves


def prefixes_held(tree: Prefixes, prefix: int, copy: int) -> Iterator[tuple[tuple[int, int], int]]:
    """What tells each prefix of a request from all others, and its tokens; the longest first."""
    while prefix != NO_PREFIX:
        parent, tokens, is_common = tree[prefix].tolist()
        yield (prefix, 0 if is_common else copy), tokens
        prefix = parent
