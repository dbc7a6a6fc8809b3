"""Which blocks a step fills. The scheduler builds this and the workers get it, as flat arrays."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfill.core.cache.resolver import NULL_BLOCK, Group


class GroupPlan(NamedTuple):
    """One group's blocks, request after request."""

    group: int
    block_ids: NDArray[np.int32]
    columns: NDArray[np.int32]  # each block's index in its request's block table
    keys: NDArray[np.int64]  # one for each request
    counts: NDArray[np.int64]  # each request's number of blocks


def columns_holding(group: Group, start: int, stop: int, table_length: int) -> range:
    """The columns of a block table that hold tokens `start` to `stop`.

    Earlier columns are shared with other requests, and later ones are lookahead.
    """
    if group.kind == "ring":
        return range(table_length)
    if group.kind == "state":
        # At a block boundary the runner has already copied the old column to the next one.
        return range((stop - 1) // group.block_span, table_length)
    return range(start // group.block_span, -(-stop // group.block_span))


def blocks_left_to_zero(
    new_block_ids: list[int], plans: Sequence[GroupPlan], groups: Sequence[Group]
) -> list[int] | None:
    """Those of a step's new blocks that its fill will not overwrite whole."""
    covered = {group.index for group in groups if group.fill_replaces_zeroing}
    filled = [plan.block_ids for plan in plans if plan.group in covered]
    if not filled:
        return new_block_ids
    new = np.array(new_block_ids, np.int32)
    left: list[int] = new[np.isin(new, np.concatenate(filled), invert=True, kind="table")].tolist()
    return left or None


class PlanBuilder:
    """Collects the blocks of the requests that one step admits."""

    def __init__(self) -> None:
        self._requests: dict[int, list[tuple[NDArray[np.int32], NDArray[np.int32], int]]] = (
            defaultdict(list)
        )

    def add(self, group: Group, first_column: int, block_ids: NDArray[np.int32], key: int) -> None:
        (live,) = np.nonzero(block_ids != NULL_BLOCK)
        if len(live):
            columns = live + first_column if group.is_positional else np.zeros_like(live)
            self._requests[group.index].append((block_ids[live], columns.astype(np.int32), key))

    def take(self) -> list[GroupPlan]:
        plans = []
        for group, requests in self._requests.items():
            block_ids, columns, keys = zip(*requests, strict=True)
            counts = np.array(list(map(len, block_ids)), np.int64)
            flat = np.concatenate(block_ids), np.concatenate(columns)
            plans.append(GroupPlan(group, *flat, np.array(keys, np.int64), counts))
        self._requests.clear()
        return plans
