"""The connector behind the `kvfill` command. No client can reach what it adds.

The command calls it directly, in the scheduler and in each worker, to change the strategy or to
record. So one engine start serves a whole comparison, and its runs can be interleaved.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvfill.core.config import FillConfig, parse_config
from kvfill.core.recording.manifest import PageFile, RankLayers
from kvfill.core.vllm.connector import KVFillConnector
from kvfill.core.vllm.identity import identity
from kvfill.core.vllm.layers import worker_rank
from kvfill.core.vllm.recorder import Chunk, PromptRecorder, chunk_of, recorded_layers
from kvfill.core.vllm.scheduler import ConnectorScheduler, FillMetadata
from kvfill.core.vllm.worker import ConnectorWorker
from kvfill.errors import KVFillError
from kvfill.plugins import Fidelity, Offer, Request, Strategy, StrategyOptions
from kvfill.plugins.discovery import PREFILL


class RealPrefill(Strategy):
    name = PREFILL
    writes = False

    def fidelities(self) -> set[Fidelity]:
        return set()

    def offer(self, request: Request) -> Offer:
        return Offer(0)


@dataclass
class RecordingMetadata(FillMetadata):
    chunk: Chunk | None = None


class SteeredConnector(KVFillConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        self._halves: dict[str, Any] = {}
        self._recorder: PromptRecorder | None = None
        self.recording = False
        super().__init__(vllm_config, role, kv_cache_config)

    @classmethod
    def read_config(cls, extra_config: object) -> FillConfig:
        if extra_config == {"strategy": PREFILL}:
            return FillConfig(RealPrefill(StrategyOptions()))
        return parse_config(extra_config)

    def use(self, choice: object) -> str | None:
        """Change the strategy while no request is in the engine. Returns why that failed."""
        key = json.dumps(choice)
        in_scheduler = self.role == KVConnectorRole.SCHEDULER
        try:
            if key not in self._halves:
                config = self.read_config({"strategy": choice})
                self._halves[key] = (
                    ConnectorScheduler(config, self._vllm_config, self._kv_cache_config)
                    if in_scheduler
                    else ConnectorWorker(config, self._vllm_config, self._groups)
                )
        except KVFillError as error:
            return str(error)
        if in_scheduler:
            self._scheduler = self._halves[key]
            self._scheduler.bind(self._kv_cache_manager)
        else:
            self._worker = self._halves[key]
        return None

    @torch.inference_mode()  # The cache may have been made in this mode.
    def wipe(self) -> None:
        for group in self._groups:
            for each in group.layers:
                each.view.zero_()

    def describe(self) -> tuple[dict[str, Any], RankLayers]:
        return identity(self._vllm_config), recorded_layers(self._groups)

    def begin_prompt(self, staging: Path, prompt: list[int]) -> None:
        rank = worker_rank(self._vllm_config)
        self._recorder = PromptRecorder(self._groups, staging, rank, prompt)

    def finish_prompt(self) -> PageFile | str:
        assert self._recorder is not None
        recorder, self._recorder = self._recorder, None
        return recorder.finish()

    def build_connector_meta(self, scheduler_output: Any) -> FillMetadata:
        if self.recording:
            return RecordingMetadata(chunk=chunk_of(scheduler_output))
        return super().build_connector_meta(scheduler_output)

    def bind_connector_metadata(self, connector_metadata: FillMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._recorder and (chunk := getattr(connector_metadata, "chunk", None)):
            self._recorder.clear_new_blocks(chunk)

    def wait_for_save(self) -> None:
        # Not `save_kv_layer`: recurrent layers and CUDA graphs never call it.
        if self._recorder and (chunk := getattr(self._connector_metadata, "chunk", None)):
            self._recorder.save(chunk)
