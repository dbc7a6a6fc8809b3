"""vLLM's connector interface, which hands each call to kvfill's scheduler or worker."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

from kvfill.core.config import ANY_MODEL, FillConfig, ModelTraits, parse_config
from kvfill.core.recording.manifest import Manifest
from kvfill.core.starter.store import StarterReader
from kvfill.core.starter.strategy import Real
from kvfill.core.vllm import compat
from kvfill.core.vllm.features import HYBRID_PREFIXES, REAL_KV, REPLAY
from kvfill.core.vllm.hybrid_hits import leave_something_to_fill
from kvfill.core.vllm.layers import KVCaches, resolve_groups
from kvfill.core.vllm.metrics import FillPromMetrics, FillStats
from kvfill.core.vllm.own_requests import OwnRequests, Task, on_workers
from kvfill.core.vllm.real_prefill import parse_config_or_prefill
from kvfill.core.vllm.realism import has_dummy_weights, is_sparse, why_values_matter
from kvfill.core.vllm.recorder import chunk_of
from kvfill.core.vllm.recording_scheduler import RecordingScheduler, find_connector
from kvfill.core.vllm.recording_worker import RecordingWorker
from kvfill.core.vllm.requirement import naming_an_untested_vllm, require, untested_notice
from kvfill.core.vllm.scheduler import ConnectorScheduler, FillMetadata
from kvfill.core.vllm.starter import starter_of
from kvfill.core.vllm.worker import ConnectorWorker
from kvfill.errors import KVFillError
from kvfill.log import FOR_SERVERS, logger
from kvfill.plugins import ReplayStrategy
from kvfill.plugins.discovery import PREFILL

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.forward_context import ForwardContext
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


class KVFillConnector(KVConnectorBase_V1, SupportsHMA):
    """Tells the scheduler that a prompt is already computed, and fills its KV blocks."""

    is_kvfill = True

    @naming_an_untested_vllm
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._traits = _traits_of(vllm_config)
        self._config = self.read_config(
            self._kv_transfer_config.kv_connector_extra_config, self._traits
        )
        self._worker: ConnectorWorker | None = None
        if role == KVConnectorRole.SCHEDULER:
            self.requests = OwnRequests(*compat.engine_being_built())
            self.recording = RecordingScheduler(self.requests, vllm_config)
            self._scheduler = self._new_scheduler(self._config)
            self.advise_on_strategy()
            if notice := untested_notice():
                logger.warning("%s", notice, extra=FOR_SERVERS)

    @classmethod
    def read_config(cls, extra_config: Any, model: ModelTraits = ANY_MODEL) -> FillConfig:
        config = parse_config(extra_config, model)
        if isinstance(config.strategy, ReplayStrategy):
            require(REAL_KV if isinstance(config.strategy, Real) else REPLAY)
        return config

    def advise_on_strategy(self) -> None:
        if "synthetic" in self._config.strategy.fidelities() and self._traits.needs_real_kv:
            logger.warning(
                'a synthetic fill measures this model wrong, because %s. Give "strategy": "real".',
                self._traits.why_values_matter,
            )

    def _new_scheduler(self, config: FillConfig) -> ConnectorScheduler:
        """Until `real` has its starter, one that fills nothing stands in."""
        if _lacks_starter(config):
            config = parse_config_or_prefill({"strategy": PREFILL})
        return ConnectorScheduler(config, self._vllm_config, self._kv_cache_config)

    def _new_worker(self, config: FillConfig) -> ConnectorWorker | None:
        if _lacks_starter(config):
            return None
        return ConnectorWorker(config, self._vllm_config, self._groups, self._spare)

    def _with_starter(self, config: FillConfig) -> Task[None]:
        """Other values are never served under the name `real`, so a failure ends the engine."""
        options = config.strategy.options
        try:
            starter = yield from starter_of(self.recording, options)
            manifest, settings = starter.manifest, replace(config, strategy=Real(options))
            executor = self.requests.core.model_executor
            on_workers(executor, lambda _: find_connector().fill_from(settings, manifest))
            self._scheduler = self._new_scheduler(replace(config, strategy=Real(options, starter)))
        except Exception as error:
            failure = self.no_real_kv(error)
            yield from self.requests.let_front_ends_start()
            raise failure from error
        self._scheduler.bind(self._kv_cache_manager)
        for request in self.requests.core.scheduler.requests.values():
            if not self.requests.owns(request.request_id):
                self._scheduler.on_new_request(request)

    def no_real_kv(self, cause: object) -> KVFillError:
        error = KVFillError(
            f"real KV could not be made: {str(cause).rstrip('.') or type(cause).__name__}. "
            'With "strategy": "random", or a command\'s --strategy random, none is needed, but the '
            "model may then decode quicker than on real traffic"
        )
        logger.error("%s.", error, extra=FOR_SERVERS)
        return error

    def fill_from(self, config: FillConfig, manifest: Manifest) -> None:
        """In a worker, whose store holds this starter."""
        starter = StarterReader(self.recording_worker.store.folder, manifest)
        self._worker = self._new_worker(
            replace(config, strategy=Real(config.strategy.options, starter))
        )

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
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None  # The scheduler reads it next, and would raise.
        if not self.requests.is_busy:
            self._scheduler.on_new_request(request)

    def has_pending_push_work(self) -> bool:
        return self.requests.is_busy  # An idle engine would take no step.

    def may_load_async(self, request: Request) -> bool:
        return False  # The default goes by what a client sent.

    @naming_an_untested_vllm
    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self.requests.is_busy:  # None makes a client's request wait.
            return 0 if self.requests.owns(request.request_id) else None, False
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
        if self.recording.is_saving:
            return FillMetadata(chunk=chunk_of(scheduler_output))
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
        if kv_cache_manager.enable_caching:
            self._watch_prefix_hits(kv_cache_manager)
        if _lacks_starter(self._config):
            if self.requests.core is None:
                raise self.no_real_kv("the scheduler runs outside vLLM's engine core")
            self.requests.start(self._with_starter(self._config))

    def _watch_prefix_hits(self, manager: KVCacheManager) -> None:
        def offered_tokens(request: Request) -> int:
            return 0 if self.requests.is_busy else self._scheduler.offered_tokens(request)

        def longest_hit(request: Request) -> int | None:
            return None if self.requests.is_busy else self._scheduler.longest_hit(request)

        groups = compat.describe_groups(self._vllm_config, self._kv_cache_config)
        if any(group.kind == "state" for group in groups):
            require(HYBRID_PREFIXES)
            leave_something_to_fill(manager, groups, offered_tokens)
        compat.limit_prefix_hits(manager, longest_hit)

    # The workers' calls

    @naming_an_untested_vllm
    def register_kv_caches(self, kv_caches: KVCaches) -> None:
        self._groups = resolve_groups(self._vllm_config, self._kv_cache_config, kv_caches)
        self._spare = compat.spare_resources(self._vllm_config)
        self.recording_worker = RecordingWorker(self._vllm_config, self._groups)
        self._worker = self._new_worker(self._config)

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.fill_whole_cache()

    def bind_connector_metadata(self, connector_metadata: FillMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        # Here, because in a step with nothing to load `start_load_kv` follows the forward pass.
        if connector_metadata.redo_startup_fill:
            self.restore_kv_caches()
        if connector_metadata.chunk:
            self.recording_worker.before_step(connector_metadata.chunk)

    @naming_an_untested_vllm
    def start_load_kv(self, forward_context: ForwardContext, **kwargs: Any) -> None:
        if self._worker:
            self._worker.fill(self._get_connector_metadata().plans)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """The fill is on the forward pass's own stream, ahead of it."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Recurrent layers and CUDA graphs never call this, so recording waits for the next."""

    def wait_for_save(self) -> None:
        if self._connector_metadata and self._connector_metadata.chunk:
            self.recording_worker.after_step(self._connector_metadata.chunk)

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


def _lacks_starter(config: FillConfig) -> bool:
    return isinstance(config.strategy, Real) and not config.strategy.has_starter


def _traits_of(vllm_config: VllmConfig) -> ModelTraits:
    model = vllm_config.model_config
    if model.runner_type != "generate":  # Nothing of it is ever filled.
        return ModelTraits()
    why = why_values_matter(model, vllm_config.speculative_config is not None)
    return ModelTraits(why, is_sparse(model), has_dummy_weights(vllm_config))
