"""Saves the KV of real prefills, chunk by chunk. It expects one request at a time, whose prompt
lacks its last token and has a cache salt of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from kvfill.core.cache.resolver import NULL_BLOCK, ResolvedGroup
from kvfill.core.fill.plan import columns_holding
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.manifest import PageFile, RankLayers, StoredLayer
from kvfill.core.recording.page_file import PageFileWriter

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

COPY_BYTES = 16 << 20
# Their window holds working state, which for every token would be far larger than the KV.
TRANSIENT_BACKENDS = ("CompressorBackend", "INKLING_SCONV_SWA")


@dataclass(frozen=True)
class Chunk:
    """Tokens `start` to `stop` of the prompt are computed in this step."""

    start: int
    stop: int
    tables: Sequence[list[int]]


def chunk_of(scheduler_output: SchedulerOutput) -> Chunk | None:
    cached = scheduler_output.scheduled_cached_reqs
    starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    starts |= {new.req_id: new.num_computed_tokens for new in scheduler_output.scheduled_new_reqs}
    for request_id, tokens in scheduler_output.num_scheduled_tokens.items():
        tables = scheduler_output.kv_connector_block_state.get_block_ids(request_id)
        return Chunk(starts[request_id], starts[request_id] + tokens, tables)
    return None


def recorded_layers(groups: Sequence[ResolvedGroup]) -> RankLayers:
    """How this worker's layers are best stored."""
    # Once one window is kept only at the prompt's end, no prefix can be served from the others.
    only_final_windows = any(
        resolved.group.backs_only_window or layer.page_format.backend in TRANSIENT_BACKENDS
        for resolved in groups
        for layer in resolved.layers
    )
    return {
        layer.name: StoredLayer(
            **layer.page_format.model_dump(),
            stored_in_rank=layer.replica_of,
            final_window=resolved.group.window_tokens if only_final_windows else None,
        )
        for resolved in groups
        for layer in resolved.layers
    }


class PromptRecorder:
    """One prompt on one worker. A failure is kept for `finish`, so that the engine lives."""

    def __init__(
        self,
        groups: Sequence[ResolvedGroup],
        staging: Path,
        rank: int,
        layers: RankLayers,
        prompt: Sequence[int],
    ) -> None:
        self._groups = [group for group in groups if group.layers]
        self._layers = layers
        self._length = len(prompt) - 1
        self._saved = 0
        self._cleared: dict[int, int] = {}
        self._failure: OSError | RecordingError | None = None
        try:
            self._file = PageFileWriter(staging, rank, layers, prompt)
        except OSError as error:
            self._failure = error

    def clear_new_blocks(self, chunk: Chunk) -> None:
        """Whole pages are saved, and where a page keeps its unused end depends on the backend.

        So blocks are zeroed before use, and no stale byte can reach the file.
        """
        if chunk.start == 0:
            self._cleared.clear()
        for group in self._groups:
            if (
                chunk.start and group.group.kind == "state"
            ):  # The runner has copied it to its new block.
                continue
            table = chunk.tables[group.group.index]
            new = [b for b in table[self._cleared.get(group.group.index, 0) :] if b != NULL_BLOCK]
            self._cleared[group.group.index] = len(table)
            rows = group.pages_of(torch.tensor(new, dtype=torch.int64))
            for layer in group.layers:
                layer.view.index_fill_(0, rows.to(layer.view.device), 0)

    def save(self, chunk: Chunk) -> None:
        # Each chunk is saved as it ends, because a sliding window frees its blocks after that.
        if self._failure or chunk.start > self._saved or chunk.start >= self._length:
            return
        try:
            for group in self._groups:
                if group.group.is_positional or chunk.stop >= self._length:
                    self._save_group(group, chunk)
            self._saved = chunk.stop
        except (OSError, RecordingError) as error:
            self._failure = error

    def finish(self) -> PageFile:
        try:
            if self._failure:
                raise self._failure
            if self._saved != self._length:
                raise RecordingError(f"the engine computed {self._saved} of {self._length} tokens")
            return self._file.finish()
        except OSError as error:
            raise RecordingError(error.strerror or str(error)) from error

    def _save_group(self, group: ResolvedGroup, chunk: Chunk) -> None:
        table = chunk.tables[group.group.index]
        columns = columns_holding(group.group, chunk.start, chunk.stop, len(table))
        if not group.group.is_positional:
            columns = columns[:1]  # The rest are for speculation.
        elif window := self._layers[group.layers[0].name].final_window:
            # The last chunk still has all of the final window, and an earlier one may have none.
            if chunk.stop < self._length:
                return
            first_token = max(0, self._length - window)
            columns = columns_holding(group.group, first_token, self._length, len(table))
        blocks = table[columns.start : columns.stop]
        if len(blocks) < len(columns) or NULL_BLOCK in blocks:
            raise RecordingError(f"KV group {group.group.index} does not hold the whole prompt")
        rows = group.pages_of(torch.tensor(blocks))
        first = columns.start * group.split if group.group.is_positional else 0
        for layer in group.layers:
            if self._layers[layer.name].stored_in_rank is not None:
                continue
            step = max(1, COPY_BYTES // layer.page_format.page_bytes)
            for at in range(0, len(rows), step):
                pages = layer.view[rows[at : at + step].to(layer.view.device)]
                self._file.write(layer.name, first + at, pages)
