"""The connector of the engines that kvfill starts itself. No client can reach what it adds.

kvfill calls it directly, in the scheduler and in each worker, to change the strategy or to record.
So one engine start serves a whole comparison, and its runs can be interleaved.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from kvfill.core.config import FillConfig
from kvfill.core.recording.manifest import PageFile, RankLayers
from kvfill.core.vllm.connector import KVFillConnector
from kvfill.core.vllm.identity import identity
from kvfill.core.vllm.layers import worker_rank
from kvfill.core.vllm.real_prefill import parse_config_or_prefill
from kvfill.core.vllm.recorder import Chunk, PromptRecorder, chunk_of, recorded_layers
from kvfill.core.vllm.scheduler import ConnectorScheduler, FillMetadata
from kvfill.core.vllm.worker import ConnectorWorker
from kvfill.errors import KVFillError
from kvfill.log import WarningCollector, logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.worker_base import WorkerBase

Value = TypeVar("Value")
# The key of the extra config that holds the --kv-transfer-config of the user's recipe.
REPLACES = "replaces"


@dataclass
class RecordingMetadata(FillMetadata):
    chunk: Chunk | None = None


class CacheDescription(NamedTuple):
    """One worker's cache, as a recording describes it."""

    identity: dict[str, Any]
    layers: RankLayers


class OwnEngineConnector(KVFillConnector):
    """Its own methods are called only while no request is in the engine."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        self._warnings = WarningCollector()
        self._schedulers: dict[str, ConnectorScheduler] = {}
        self._workers: dict[str, ConnectorWorker] = {}
        self._recorder: PromptRecorder | None = None
        self.is_recording = False
        super().__init__(vllm_config, role, kv_cache_config)

    @classmethod
    def read_config(cls, extra_config: Any) -> FillConfig:
        return parse_config_or_prefill({k: v for k, v in extra_config.items() if k != REPLACES})

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        connector, transfer = _replaced(vllm_config.kv_transfer_config)
        if connector is None:
            return None
        theirs = copy.copy(vllm_config)
        theirs.kv_transfer_config = transfer
        return cast(str | None, connector.get_required_kvcache_layout(theirs))

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        """The deployment would not have the kernels that its own connector turns off."""
        connector, transfer = _replaced(kv_transfer_config)
        if transfer and not (connector and connector.only_restores_canonical_kv(transfer)):
            return False
        return super().only_restores_canonical_kv(kv_transfer_config)

    def advise_on_strategy(self) -> None:
        """A measurement's result has advice of its own."""

    def set_strategy(self, choice: object) -> None:
        """Each strategy is started once, however often it is chosen."""
        key = json.dumps(choice)
        extra = {**self._kv_transfer_config.kv_connector_extra_config, "strategy": choice}
        if self.role == KVConnectorRole.SCHEDULER:
            if key not in self._schedulers:
                config = self.read_config(extra)
                self._schedulers[key] = ConnectorScheduler(
                    config, self._vllm_config, self._kv_cache_config
                )
            self._scheduler = self._schedulers[key]
            self._scheduler.bind(self._kv_cache_manager)
        else:
            if key not in self._workers:
                config = self.read_config(extra)
                self._workers[key] = ConnectorWorker(
                    config, self._vllm_config, self._groups, self._spare
                )
            self._worker = self._workers[key]

    def get_warnings(self) -> list[str]:
        return self._warnings.messages

    def wipe_cache(self) -> None:
        with torch.inference_mode():  # The cache may have been made in this mode.
            for view in self.cache_views():
                view.zero_()

    def cache_views(self) -> list[torch.Tensor]:
        return [layer.view for group in self._groups for layer in group.layers]

    def describe_cache(self) -> CacheDescription:
        return CacheDescription(identity(self._vllm_config), recorded_layers(self._groups))

    def begin_prompt(self, staging: Path, ranks: list[RankLayers], prompt: list[int]) -> None:
        rank = worker_rank(self._vllm_config)
        self._recorder = PromptRecorder(self._groups, staging, rank, ranks[rank], prompt)

    def finish_prompt(self) -> PageFile:
        assert self._recorder is not None
        recorder, self._recorder = self._recorder, None
        return recorder.finish()

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> FillMetadata:
        if self.is_recording:
            return RecordingMetadata(chunk=chunk_of(scheduler_output))
        return super().build_connector_meta(scheduler_output)

    def bind_connector_metadata(self, connector_metadata: FillMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._recorder and (chunk := _chunk_in(connector_metadata)):
            with _waiting_for_the_device():
                self._recorder.clear_new_blocks(chunk)

    def wait_for_save(self) -> None:
        # Not `save_kv_layer`: recurrent layers and CUDA graphs never call it.
        if self._recorder and (chunk := _chunk_in(self._connector_metadata)):
            with _waiting_for_the_device():
                self._recorder.save(chunk)


# Some models admit a connector only under the built-in one's name.
DecodeBenchConnector = OwnEngineConnector


def _chunk_in(metadata: FillMetadata | None) -> Chunk | None:
    return metadata.chunk if isinstance(metadata, RecordingMetadata) else None


def _waiting_for_the_device() -> AbstractContextManager[object]:
    """Recording cannot help that, and vLLM may have been told to forbid it."""
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed

    return cast(AbstractContextManager[object], gpu_sync_allowed())


def _replaced(ours: KVTransferConfig) -> tuple[Any, KVTransferConfig | None]:
    """The class of the recipe's own connector, if that is installed here, and its config."""
    if not (given := ours.kv_connector_extra_config.get(REPLACES)):
        return None, None
    transfer = KVTransferConfig(**given)
    try:
        return KVConnectorFactory.get_connector_class(transfer), transfer
    except (ImportError, AttributeError, ValueError) as error:
        logger.warning(
            "The connector %s cannot be loaded here, so it cannot say which cache layout it needs "
            "(%s). VLLM_KV_CACHE_LAYOUT sets one.",
            transfer.kv_connector,
            error,
        )
        return None, transfer


def own_connector(outermost: KVConnectorBase_V1 | None = None) -> OwnEngineConnector:
    """By default this worker's. For HiSparse, vLLM puts it into a `MultiConnector`."""
    found = outermost or get_kv_transfer_group()
    if isinstance(found, OwnEngineConnector):
        return found
    return next(each for each in found.sub_connectors if isinstance(each, OwnEngineConnector))


def own_counts(stats: Mapping[str, Any]) -> Mapping[str, float]:
    """A `MultiConnector` has each child's stats under the name of its class."""
    counts: Mapping[str, Any] = stats.get(OwnEngineConnector.__name__, stats)
    return {name: count for name, count in counts.items() if not isinstance(count, Mapping)}


@dataclass(frozen=True)
class Reply(Generic[Value]):
    """A worker's answer. vLLM would turn an error into text, and leave other ranks' unread."""

    value: Value | None = None
    error: KVFillError | None = None

    def result(self) -> Value:
        if self.error:
            raise self.error
        return cast(Value, self.value)


def call_connector(worker: WorkerBase, call: Callable[[OwnEngineConnector], Value]) -> Reply[Value]:
    """Runs in a worker."""
    try:
        return Reply(call(own_connector()))
    except KVFillError as error:
        return Reply(error=error)
