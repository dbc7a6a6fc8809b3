"""The worker half: fills the planned blocks and counts what that cost."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kvfill.core.cache.resolver import ResolvedGroup
from kvfill.core.config import FillConfig
from kvfill.core.fill.filler import Filler
from kvfill.core.fill.plan import GroupPlan
from kvfill.core.fill.startup import filled_at_startup, report_groups
from kvfill.core.fill.stopwatch import Stopwatch
from kvfill.core.vllm.identity import identity
from kvfill.core.vllm.layers import worker_rank
from kvfill.core.vllm.metrics import FillStats
from kvfill.plugins import Cache


def describe_cache(vllm_config: Any, groups: Sequence[ResolvedGroup]) -> Cache:
    return Cache(
        layers=[each.layer for group in groups for each in group.layers],
        rank=worker_rank(vllm_config),
        identity=partial(identity, vllm_config),
    )


class ConnectorWorker:
    def __init__(
        self, config: FillConfig, vllm_config: Any, groups: Sequence[ResolvedGroup]
    ) -> None:
        cache = describe_cache(vllm_config, groups)
        self._filler = Filler(config.strategy, groups, cache)
        self._startup_groups = filled_at_startup(config, [each.group for each in groups])
        self._stats = FillStats()
        self._stopwatch = Stopwatch(any(each.view.is_cuda for g in groups for each in g.layers))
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
