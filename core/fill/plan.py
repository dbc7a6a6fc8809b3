"""Which blocks a step fills. The scheduler builds this and the workers get it, as flat arrays."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvfill.core.cache.resolver import NULL_BLOCK, Group
from kvfill.plugins import Fidelity, Offer, Pages


class GroupPlan(NamedTuple):
    """One group's blocks for the offers of one fidelity, request after request."""

    group: int
    block_ids: NDArray[np.int32]
    columns: NDArray[np.int32]  # each block's index in its request's block table
    keys: NDArray[np.int64]  # one for each request
    counts: NDArray[np.int64]  # each request's number of blocks
    fidelity: Fidelity = "synthetic"


class PlannedPages(NamedTuple):
    """Kernel pages of one plan, with an item for each."""

    rows: NDArray[np.int64]  # in the group's tensors
    positions: NDArray[np.int64]
    keys: NDArray[np.int64]
    split: int  # pages in a block

    def for_strategy(self) -> Pages:
        return Pages(
            block_ids=torch.from_numpy(self.rows // self.split),
            positions=torch.from_numpy(self.positions),
            keys=torch.from_numpy(self.keys),
        )


def planned_pages(plan: GroupPlan, split: int, most_pages: int) -> Iterator[PlannedPages]:
    """The plan's pages, in pieces of whole blocks."""

    def pages_of(blocks: NDArray[np.int32]) -> NDArray[np.int64]:
        wide = blocks.astype(np.int64)
        return wide if split == 1 else (wide[:, None] * split + np.arange(split)).ravel()

    step, ends = max(1, most_pages // split), plan.counts.cumsum()
    for first in range(0, len(plan.block_ids), step):
        some = slice(first, first + step)
        counts = np.minimum(ends, some.stop) - np.maximum(ends - plan.counts, first)
        keys = plan.keys.repeat(np.maximum(counts, 0) * split)
        yield PlannedPages(
            pages_of(plan.block_ids[some]), pages_of(plan.columns[some]), keys, split
        )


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
        self._requests: dict[
            tuple[int, Fidelity], list[tuple[NDArray[np.int32], NDArray[np.int32], int]]
        ] = defaultdict(list)

    def add(
        self, group: Group, first_column: int, block_ids: NDArray[np.int32], offer: Offer
    ) -> None:
        (live,) = np.nonzero(block_ids != NULL_BLOCK)
        if len(live):
            columns = live + first_column if group.is_positional else np.zeros_like(live)
            request = block_ids[live], columns.astype(np.int32), offer.key or 0
            self._requests[group.index, offer.fidelity].append(request)

    def take(self) -> list[GroupPlan]:
        plans = []
        for (group, fidelity), requests in self._requests.items():
            block_ids, columns, keys = zip(*requests, strict=True)
            counts = np.array(list(map(len, block_ids)), np.int64)
            flat = np.concatenate(block_ids), np.concatenate(columns)
            plans.append(GroupPlan(group, *flat, np.array(keys, np.int64), counts, fidelity))
        self._requests.clear()
        return plans
