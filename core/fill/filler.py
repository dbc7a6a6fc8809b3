"""Fills a worker's cache: from a step's plan, through the strategy, to the writer."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from kvfill.core.cache.resolver import Group, ResolvedGroup, formats_overlay
from kvfill.core.fill.plan import GroupPlan
from kvfill.core.fill.resident import DeviceRoom
from kvfill.core.fill.sources import ValuesSource, build_sources
from kvfill.core.writer import Targets, Transfer, Writer
from kvfill.plugins import BankStrategy, Cache, Pages, Strategy
from kvfill.plugins.checks import blamed_on

# Pages (of one layer each) in one launch. The tables take up to 24 bytes for each, so this
# bounds their memory; it is 32 GiB of 64 KiB pages.
PAGES_PER_LAUNCH = 1 << 19


class Filler:
    """Writes only through a group's own layers, since groups overlay the same memory."""

    def __init__(
        self,
        strategy: Strategy,
        groups: Sequence[ResolvedGroup],
        cache: Cache,
        unbudgeted_share: float = 1.0,
    ) -> None:
        self._groups = {group.group.index: group for group in groups if group.layers}
        if self._groups:
            with blamed_on(strategy, "start_worker"):
                strategy.start_worker(cache)
        written = list(self._groups.values()) if strategy.writes else []
        targets = [Targets([layer.view]) for group in written for layer in group.layers]
        self.writer = Writer(targets, from_host=not isinstance(strategy, BankStrategy))
        room = DeviceRoom(unbudgeted_share)
        self._sources = build_sources(strategy, written, self.writer, room) if written else {}

    def fill(self, plans: Iterable[GroupPlan]) -> int:
        """Write the planned blocks, and return how many bytes that was."""
        # A group can be empty on this pipeline stage.
        plans = [plan for plan in plans if plan.group in self._sources]
        written = 0
        for plan in plans:
            group = self._groups[plan.group]
            group.check_blocks(torch.from_numpy(plan.block_ids))
            row_bytes = sum(source.targets.row_bytes for source in self._sources[plan.group])
            written += len(plan.block_ids) * group.split * row_bytes
        for launch in self._launches(plans):
            self.writer.write(launch)
        return written

    def fill_groups(self, indices: Iterable[int]) -> None:
        """Write every block of these groups, as if one request held them all."""
        groups = [self._groups[index] for index in indices if index in self._sources]
        self.fill(_plan_of_every_block(resolved.group) for resolved in groups)
        if formats_overlay(list(self._groups.values())):
            # Every group's padding reads the null block, and only zeros are valid in every format.
            for resolved in groups:
                for layer in resolved.layers:
                    with torch.inference_mode():  # The cache may have been made in this mode.
                        layer.view[: resolved.split].zero_()

    def _launches(self, plans: Sequence[GroupPlan]) -> Iterator[list[Transfer]]:
        batch: list[Transfer] = []
        for plan in plans:
            for rows, pages in self._pages(plan):
                for source in self._sources[plan.group]:
                    if isinstance(source, ValuesSource):
                        # Fresh values are as large as what they fill, so they cannot wait.
                        yield from ([transfer] for transfer in source.transfers(rows, pages))
                        continue
                    waiting = sum(transfer.offsets.numel() for transfer in batch)
                    if batch and waiting + len(rows) * len(source.targets.views) > PAGES_PER_LAUNCH:
                        yield batch
                        batch.clear()
                    batch.extend(source.transfers(rows, pages))
        if batch:
            yield batch

    def _pages(self, plan: GroupPlan) -> Iterator[tuple[torch.Tensor, Pages]]:
        """The plan's kernel pages and their rows, in pieces that fit a launch."""
        group = self._groups[plan.group]
        # With few layers, the arrays that describe the pages outweigh the tables.
        targets = max(4, *(len(source.targets.views) for source in self._sources[plan.group]))
        step = max(1, PAGES_PER_LAUNCH // (targets * group.split))
        ends = np.cumsum(plan.counts)
        for first in range(0, len(plan.block_ids), step):
            block_ids = plan.block_ids[first : first + step].astype(np.int64)
            columns = plan.columns[first : first + step].astype(np.int64)
            counts = np.diff(np.clip(ends, first, first + step), prepend=first)
            pages = Pages(
                block_ids=torch.from_numpy(np.repeat(block_ids, group.split)),
                positions=group.pages_of(torch.from_numpy(columns)),
                keys=torch.from_numpy(np.repeat(plan.keys, counts * group.split)),
            )
            yield group.pages_of(torch.from_numpy(block_ids)), pages


def _plan_of_every_block(group: Group) -> GroupPlan:
    blocks = np.arange(group.num_blocks, dtype=np.int32)
    if group.is_positional:
        # The null block comes last, as no request starts with it.
        columns, keys, counts = np.roll(blocks, 1), np.array([0]), np.array([len(blocks)])
    else:
        columns, keys = np.zeros_like(blocks), blocks.astype(np.int64)
        counts = np.ones_like(keys)
    return GroupPlan(group.index, blocks, columns, keys, counts)
