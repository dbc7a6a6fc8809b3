"""The part of a worker's connector that records, for a starter or for `kvfill record`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from kvfill.core.cache.resolver import ResolvedGroup
from kvfill.core.recording.manifest import PageFile, RankLayers
from kvfill.core.recording.mapping import map_file
from kvfill.core.recording.reader import MappedPages
from kvfill.core.recording.rotary import RotaryLayers
from kvfill.core.recording.rotary_fit import fit_rules
from kvfill.core.recording.safetensors import read_header
from kvfill.core.starter.store import Store
from kvfill.core.vllm.identity import identity
from kvfill.core.vllm.layers import worker_rank
from kvfill.core.vllm.recorder import Chunk, PromptRecorder, recorded_layers
from kvfill.core.vllm.rotary_tables import rotary_spectra

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerBase


class CacheDescription(NamedTuple):
    """One worker's cache, as a recording describes it."""

    identity: dict[str, Any]
    layers: RankLayers


class RecordingWorker:
    store: Store  # of the starter that is being found or made

    def __init__(self, vllm_config: VllmConfig, groups: Sequence[ResolvedGroup]) -> None:
        self._vllm_config, self._groups = vllm_config, groups
        self.rank = worker_rank(vllm_config)
        self._recorder: PromptRecorder | None = None
        self._stores: dict[str, Store] = {}  # One with no cache folder goes with its object.

    def describe(self) -> CacheDescription:
        return CacheDescription(identity(self._vllm_config), recorded_layers(self._groups))

    def open_store(self, key: str) -> None:
        self.store = self._stores.setdefault(key, Store(key, self.rank))

    def begin(self, staging: Path | None, ranks: Sequence[RankLayers], prompt: list[int]) -> None:
        """With no `staging`, it is the store's."""
        self._staging, self._layers = staging or self.store.staging, ranks[self.rank]
        self._recorder = PromptRecorder(
            self._groups, self._staging, self.rank, self._layers, prompt
        )

    def before_step(self, chunk: Chunk) -> None:
        if self._recorder:
            with _waiting_for_the_device():
                self._recorder.clear_new_blocks(chunk)

    def after_step(self, chunk: Chunk) -> None:
        if self._recorder:
            with _waiting_for_the_device():
                self._recorder.save(chunk)

    def finish(self) -> PageFile:
        assert self._recorder is not None
        recorder, self._recorder = self._recorder, None
        return recorder.finish()

    def rotary_rules(self, worker: WorkerBase, probe: PageFile, tokens: int) -> list[RotaryLayers]:
        """Of the probe that was recorded last, which is then removed."""
        path = self._staging / Path(probe.path).name
        pages = MappedPages(map_file(path), read_header(path))
        path.unlink()
        spectra = {tuple(spectrum): spectrum for spectrum in rotary_spectra(worker)}
        return fit_rules([pages], [self._layers], tokens, list(spectra.values()))


def _waiting_for_the_device() -> AbstractContextManager[object]:
    """Recording cannot help that, and vLLM may have been told to forbid it."""
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed

    return cast(AbstractContextManager[object], gpu_sync_allowed())
