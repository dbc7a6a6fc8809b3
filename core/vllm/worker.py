"""The connector in a worker: fills the planned blocks and counts what that cost."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from kvfill.core.cache.resolver import ResolvedGroup
from kvfill.core.config import FillConfig
from kvfill.core.fill.filler import Filler
from kvfill.core.fill.plan import GroupPlan
from kvfill.core.fill.replay.spare import SpareResources
from kvfill.core.fill.startup import filled_at_startup, report_groups
from kvfill.core.fill.stopwatch import Stopwatch
from kvfill.core.vllm.identity import identity
from kvfill.core.vllm.layers import worker_rank
from kvfill.core.vllm.metrics import FillStats
from kvfill.plugins import Cache

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def describe_cache(vllm_config: VllmConfig, groups: Sequence[ResolvedGroup]) -> Cache:
    return Cache(
        layers=[target.layer for group in groups for target in group.layers],
        rank=worker_rank(vllm_config),
        identity=partial(identity, vllm_config),
    )


class ConnectorWorker:
    """Ready to fill once it is built: the strategy has started, and has passed a dry run."""

    def __init__(
        self,
        config: FillConfig,
        vllm_config: VllmConfig,
        groups: Sequence[ResolvedGroup],
        spare: SpareResources,
    ) -> None:
        cache = describe_cache(vllm_config, groups)
        self._filler = Filler(config.strategy, groups, cache, spare)
        self._startup_groups = filled_at_startup(config, [resolved.group for resolved in groups])
        self._stats = FillStats()
        on_gpu = any(layer.view.is_cuda for group in groups for layer in group.layers)
        self._stopwatch = Stopwatch(on_gpu)
        if cache.rank % vllm_config.parallel_config.tensor_parallel_size == 0:
            report_groups(config, groups)
        self.fill_whole_cache()

    def fill_whole_cache(self) -> None:
        self._filler.fill_groups(group.index for group in self._startup_groups)

    def fill(self, plans: Sequence[GroupPlan]) -> None:
        if plans:
            with self._stopwatch.timing():
                self._stats.add("bytes_written", self._filler.fill(plans))

    def take_stats(self) -> FillStats | None:
        self._stats.add("fill_seconds", self._stopwatch.take())
        return self._stats.take()
