"""The connector of a server that kvfill starts. It leaves in a folder what HTTP would not tell."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from kvfill.core.vllm.layers import KVCaches
from kvfill.core.vllm.own_engine import OwnEngineConnector
from kvfill.errors import KVFillError
from kvfill.files import replace_file
from kvfill.log import WarningCollector
from kvfill.measure.engines.compat import mend_cpu_rejection_sampler
from kvfill.measure.engines.provenance import WorkerInfo, describe_device

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
    from vllm.v1.kv_cache_interface import KVCacheConfig

FOLDER_VARIABLE = "KVFILL_NOTES_FOLDER"


class Notes(BaseModel):
    """One connector's."""

    warnings: list[str] = []
    error: str | None = None
    worker: WorkerInfo | None = None


def read_notes(folder: Path) -> list[Notes]:
    return [Notes.model_validate_json(file.read_bytes()) for file in sorted(folder.glob("*.json"))]


class _NoteTaker(WarningCollector):
    def __init__(self) -> None:
        super().__init__()
        self._path = Path(os.environ[FOLDER_VARIABLE], f"{secrets.token_hex(8)}.json")
        self._notes = Notes()

    def add(self, message: str, kind: str | None = None) -> None:
        super().add(message, kind)
        if self.messages != self._notes.warnings:
            self.note(warnings=list(self.messages))

    def note(self, **fields: object) -> None:
        self._notes = self._notes.model_copy(update=fields)
        replace_file(self._path, self._notes.model_dump_json().encode())

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except KVFillError as error:
            self.note(error=str(error))
            raise


class DecodeBenchConnector(OwnEngineConnector):
    """Some models admit a connector only under the built-in one's name."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        self._note_taker = _NoteTaker()
        with self._note_taker.noting_errors():
            super().__init__(vllm_config, role, kv_cache_config)

    def no_real_kv(self, cause: object) -> KVFillError:
        error = super().no_real_kv(cause)
        self._note_taker.note(error=str(error))
        return error

    def register_kv_caches(self, kv_caches: KVCaches) -> None:
        with self._note_taker.noting_errors():
            super().register_kv_caches(kv_caches)
        mend_cpu_rejection_sampler()
        views = self.cache_views()
        device = next((view.device for view in views), self._vllm_config.device_config.device)
        self._note_taker.note(worker=describe_device(device, self._vllm_config))
