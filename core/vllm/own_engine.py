"""The connector of the engines that kvfill starts itself. No client can reach what it adds.

kvfill calls it directly, in the scheduler and in each worker, to change the strategy or to record.
So one engine start serves a whole comparison, and its runs can be interleaved.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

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
from kvfill.log import WarningCollector

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.worker_base import WorkerBase

Value = TypeVar("Value")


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
    def read_config(cls, extra_config: object) -> FillConfig:
        return parse_config_or_prefill(extra_config)

    def advise_on_strategy(self) -> None:
        """A measurement's result has advice of its own."""

    def set_strategy(self, choice: object) -> None:
        """Each strategy is started once, however often it is chosen."""
        key = json.dumps(choice)
        if self.role == KVConnectorRole.SCHEDULER:
            if key not in self._schedulers:
                config = self.read_config({"strategy": choice})
                self._schedulers[key] = ConnectorScheduler(
                    config, self._vllm_config, self._kv_cache_config
                )
            self._scheduler = self._schedulers[key]
            self._scheduler.bind(self._kv_cache_manager)
        else:
            if key not in self._workers:
                config = self.read_config({"strategy": choice})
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
        if self._recorder and (chunk := getattr(connector_metadata, "chunk", None)):
            with gpu_sync_allowed():
                self._recorder.clear_new_blocks(chunk)

    def wait_for_save(self) -> None:
        # Not `save_kv_layer`: recurrent layers and CUDA graphs never call it.
        if self._recorder and (chunk := getattr(self._connector_metadata, "chunk", None)):
            with gpu_sync_allowed():  # Recording cannot help waiting for the device.
                self._recorder.save(chunk)


# Some models admit a connector only under the built-in one's name.
DecodeBenchConnector = OwnEngineConnector


def own_engine_transfer_config(strategy: object) -> KVTransferConfig:
    return KVTransferConfig(
        kv_connector="DecodeBenchConnector",
        kv_connector_module_path=__name__,
        kv_role="kv_both",
        kv_connector_extra_config={"strategy": strategy},
    )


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
        return Reply(call(get_kv_transfer_group()))
    except KVFillError as error:
        return Reply(error=error)
