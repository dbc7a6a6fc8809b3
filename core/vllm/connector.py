"""vLLM's connector interface, which hands each call to kvfill's scheduler or worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

from kvfill.core.config import FillConfig, parse_config
from kvfill.core.vllm.compat import describe_groups, spare_resources
from kvfill.core.vllm.features import HYBRID_PREFIXES, REPLAY
from kvfill.core.vllm.hybrid_hits import leave_something_to_fill
from kvfill.core.vllm.layers import KVCaches, resolve_groups
from kvfill.core.vllm.metrics import FillPromMetrics, FillStats
from kvfill.core.vllm.realism import advice_on_synthetic_kv
from kvfill.core.vllm.requirement import naming_an_untested_vllm, require, untested_notice
from kvfill.core.vllm.scheduler import ConnectorScheduler, FillMetadata
from kvfill.core.vllm.worker import ConnectorWorker
from kvfill.log import FOR_SERVERS, logger
from kvfill.plugins import ReplayStrategy

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.forward_context import ForwardContext
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


class KVFillConnector(KVConnectorBase_V1, SupportsHMA):
    """Tells the scheduler that a prompt is already computed, and fills its KV blocks."""

    @naming_an_untested_vllm
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config = self.read_config(self._kv_transfer_config.kv_connector_extra_config)
        self._worker: ConnectorWorker | None = None
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = ConnectorScheduler(self._config, vllm_config, kv_cache_config)
            self.advise_on_strategy()
            if notice := untested_notice():
                logger.warning("%s", notice, extra=FOR_SERVERS)

    @classmethod
    def read_config(cls, extra_config: Any) -> FillConfig:
        config = parse_config(extra_config)
        if isinstance(config.strategy, ReplayStrategy):
            require(REPLAY)
        return config

    def advise_on_strategy(self) -> None:
        is_synthetic = "synthetic" in self._config.strategy.fidelities()
        if is_synthetic and (advice := advice_on_synthetic_kv(self._vllm_config)):
            logger.warning("%s", advice)

    # vLLM calls these two while it builds its config, so a bad one fails before the model loads.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        cls.read_config(kv_transfer_config.kv_connector_extra_config)
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        cls.read_config(extra_config)
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        """On ROCm, some kernels are used only then."""
        return cls.read_config(kv_transfer_config.kv_connector_extra_config).loads_only_finite_pages

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    # The scheduler's calls

    @naming_an_untested_vllm
    def on_new_request(self, request: Request) -> None:
        self._scheduler.on_new_request(request)

    def may_load_async(self, request: Request) -> bool:
        return False  # The default goes by what a client sent.

    @naming_an_untested_vllm
    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        return self._scheduler.get_num_new_matched_tokens(request, num_computed_tokens), False

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    @naming_an_untested_vllm
    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.update_state_after_alloc(request, blocks, num_external_tokens)

    @naming_an_untested_vllm
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> FillMetadata:
        return self._scheduler.build_connector_meta(scheduler_output)

    @naming_an_untested_vllm
    def request_finished(
        self, request: Request, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.request_finished(request)

    def request_finished_all_groups(
        self, request: Request, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids)

    def reset_cache(self) -> bool:
        self._scheduler.reset_cache()
        return True

    @naming_an_untested_vllm
    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)
        groups = describe_groups(self._vllm_config, self._kv_cache_config)
        if kv_cache_manager.enable_caching and any(group.kind == "state" for group in groups):
            require(HYBRID_PREFIXES)
            leave_something_to_fill(
                kv_cache_manager, groups, lambda request: self._scheduler.offered_tokens(request)
            )

    # The workers' calls

    @naming_an_untested_vllm
    def register_kv_caches(self, kv_caches: KVCaches) -> None:
        self._groups = resolve_groups(self._vllm_config, self._kv_cache_config, kv_caches)
        self._spare = spare_resources(self._vllm_config)
        self._worker = ConnectorWorker(self._config, self._vllm_config, self._groups, self._spare)

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.fill_whole_cache()

    def bind_connector_metadata(self, connector_metadata: FillMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        # Here, because in a step with nothing to load `start_load_kv` follows the forward pass.
        if connector_metadata.redo_startup_fill:
            self.restore_kv_caches()

    @naming_an_untested_vllm
    def start_load_kv(self, forward_context: ForwardContext, **kwargs: Any) -> None:
        assert self._worker is not None, "vLLM registers the caches before the first step"
        self._worker.fill(self._get_connector_metadata().plans)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """The fill is on the forward pass's own stream, ahead of it."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Nothing is saved."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""

    # Metrics

    def get_kv_connector_stats(self) -> FillStats | None:
        if self.role == KVConnectorRole.SCHEDULER:
            return self._scheduler.accounting.stats.take()
        return self._worker.take_stats() if self._worker else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> FillStats:
        stats = FillStats()
        stats.data.update(data or {})
        return stats

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: Any,
        labelnames: Any,
        per_engine_labelvalues: Any,
    ) -> FillPromMetrics:
        return FillPromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)
