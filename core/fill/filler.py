"""Fills a worker's cache: from a step's plan, through the strategy, to the writer."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from kvfill.core.cache.resolver import Group, ResolvedGroup, formats_overlay
from kvfill.core.fill.plan import GroupPlan, planned_pages
from kvfill.core.fill.replay.source import replay_sources
from kvfill.core.fill.replay.spare import SpareResources
from kvfill.core.fill.sources import Source, ValuesSource, build_sources
from kvfill.core.writer import Targets, Work, Writer
from kvfill.plugins import BankStrategy, Cache, ReplayStrategy, Strategy
from kvfill.plugins.checks import blamed_on

# This bounds the memory of a launch's table. An entry is 8 bytes, for a page or for one layer's.
ENTRIES_PER_LAUNCH = 1 << 19
# For each page. With fewer, the arrays that describe the pages would outweigh the table.
LEAST_ENTRIES = 4


class Filler:
    """Writes only through a group's own layers, since groups overlay the same memory."""

    def __init__(
        self,
        strategy: Strategy,
        groups: Sequence[ResolvedGroup],
        cache: Cache,
        spare: SpareResources | None = None,
    ) -> None:
        self._groups = {group.group.index: group for group in groups if group.layers}
        self._sources: dict[int, Sequence[Source]] = {}
        recorded = None
        if self._groups:
            with blamed_on(strategy, "start_worker"):
                strategy.start_worker(cache)
                if isinstance(strategy, ReplayStrategy):
                    recorded = strategy.open_pages(cache)
        written = list(self._groups.values()) if strategy.writes else []
        targets = [Targets([layer.view for layer in group.layers]) for group in written]
        spare, from_host = spare or SpareResources(), not isinstance(strategy, BankStrategy)
        self.writer = Writer(targets, from_host, spare.threads)
        if written and recorded:
            replays = replay_sources(recorded, written, self.writer, spare)
            self._sources = {index: [source] for index, source in replays.items()}
        elif written:
            self._sources = build_sources(strategy, written)

    def fill(self, plans: Iterable[GroupPlan]) -> int:
        """Write the planned blocks, and return how many bytes that was."""
        # A group can be empty on this pipeline stage.
        plans = [plan for plan in plans if plan.group in self._sources]
        written = 0
        for plan in plans:
            group = self._groups[plan.group]
            group.check_blocks(plan.block_ids)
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

    def _launches(self, plans: Sequence[GroupPlan]) -> Iterator[list[Work]]:
        batch: list[Work] = []
        waiting = 0
        for plan in plans:
            sources = self._sources[plan.group]
            per_page = max(LEAST_ENTRIES, *(each.entries_per_page(plan) for each in sources))
            split = self._groups[plan.group].split
            for pages in planned_pages(plan, split, ENTRIES_PER_LAUNCH // per_page):
                for source in sources:
                    if isinstance(source, ValuesSource):
                        # Fresh values are as large as what they fill, so they cannot wait.
                        yield from ([each] for each in source.work(plan, pages))
                        continue
                    for each in source.work(plan, pages):
                        if batch and waiting + each.num_entries > ENTRIES_PER_LAUNCH:
                            yield batch
                            batch, waiting = [], 0
                        batch.append(each)
                        waiting += each.num_entries
        if batch:
            yield batch


def _plan_of_every_block(group: Group) -> GroupPlan:
    blocks = np.arange(group.num_blocks, dtype=np.int32)
    if group.is_positional:
        # The null block comes last, as no request starts with it.
        columns, keys, counts = np.roll(blocks, 1), np.array([0]), np.array([len(blocks)])
    else:
        columns, keys = np.zeros_like(blocks), blocks.astype(np.int64)
        counts = np.ones_like(keys)
    return GroupPlan(group.index, blocks, columns, keys, counts)
