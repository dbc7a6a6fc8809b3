"""Rewrites a recording for another tensor-parallel size or kernel block size, byte for byte."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.heads import WholeLayer, whole_layers
from kvfill.core.recording.manifest import RankLayers, RecordedPrompt, StoredLayer
from kvfill.core.recording.page_file import PageFileWriter, file_size
from kvfill.core.recording.reader import MappedPages, RecordingReader

# Of one layer's pages, on all ranks, in memory at once.
CHUNK_BYTES = 8 << 20
MAX_RANKS, MAX_KERNEL_BLOCK = 1024, 65536


@dataclass(frozen=True)
class LayerPlan:
    source: WholeLayer
    target: StoredLayer
    ranks: range  # of the new recording, each with the next heads; those between repeat them
    is_copied: bool  # as it is, so that its pages need not be understood


class Conversion:
    """Refuses what it cannot do exactly as it is built, before anything is written."""

    def __init__(
        self,
        recording: RecordingReader,
        tensor_parallel_size: int | None,
        kernel_block_size: int | None,
    ) -> None:
        self._recording, self._manifest = recording, recording.manifest
        self._tp = tensor_parallel_size or self._manifest.tensor_parallel_size
        if self._tp > MAX_RANKS or (kernel_block_size or 0) > MAX_KERNEL_BLOCK:
            raise RecordingError(
                f"a conversion takes at most {MAX_RANKS} ranks, and pages of at most "
                f"{MAX_KERNEL_BLOCK} tokens"
            )
        stages = len(self._manifest.ranks) // self._manifest.tensor_parallel_size
        self._ranks: list[RankLayers] = [{} for _ in range(stages * self._tp)]
        try:
            self._plans = [
                self._plan(stage, layer, kernel_block_size)
                for stage, layer in whole_layers(recording)
            ]
        except RecordingError as error:
            raise RecordingError(f"cannot convert {recording.folder}: {error}") from None
        for plan in self._plans:
            for first in plan.ranks:
                self._ranks[first][plan.source.name] = plan.target
                link = {"stored_in_rank": first}
                for replica in range(first + 1, first + plan.ranks.step):
                    self._ranks[replica][plan.source.name] = plan.target.model_copy(update=link)

    def write(self, out: Path, on_progress: Callable[[int, int], object] | None = None) -> int:
        """Returns how many prompts `out` then holds. Those already there are kept."""
        if out.resolve() == self._recording.folder:
            raise RecordingError(f"cannot convert {out} into itself: give another folder")
        manifest = self._manifest
        identity = manifest.valid_for | {"tensor_parallel_size": self._tp}
        with RecordingFolder(out) as folder:
            folder.begin(manifest.source, identity, self._ranks, manifest.version)
            if folder.ranks != self._ranks:
                raise RecordingError(f"{out} holds a recording that is laid out in another way")
            if manifest.rotary is not None:
                folder.set_rotary_rules(manifest.rotary)
            missing = [p for p in manifest.prompts if p.id not in folder or folder.damage(p.id)]
            sizes = [file_size(layers, p.tokens) for p in missing for layers in self._ranks]
            folder.require_room(sum(sizes), len(sizes))
            for done, prompt in enumerate(missing, start=1):
                self._write_prompt(prompt, folder)
                if on_progress:
                    on_progress(done, len(missing))
        return len(folder)

    def _plan(self, stage: int, layer: WholeLayer, kernel_block_size: int | None) -> LayerPlan:
        old, ranks = layer.stored, range(stage * self._tp, (stage + 1) * self._tp)
        same_ranks = self._tp == self._manifest.tensor_parallel_size
        if old.kind == "state":
            if not same_ranks:
                layer.require_known_order()
            return LayerPlan(layer, old, ranks[:: self._tp // len(layer.ranks)], is_copied=True)
        if max(layer.heads, self._tp) % min(layer.heads, self._tp):
            raise RecordingError(
                f"the {layer.heads} KV heads of {layer.name} do not divide among {self._tp} ranks"
            )
        target, heads = old, max(1, layer.heads // self._tp)
        if heads != old.shape[1]:
            layer.require_known_order()
            target = _resized(target, old.shape[0], heads)
        if old.kernel_block_size and kernel_block_size not in (None, old.kernel_block_size):
            target = self._with_kernel_block(layer, target, kernel_block_size or 0)
        return LayerPlan(layer, target, ranks[:: max(1, self._tp // layer.heads)], target == old)

    def _with_kernel_block(self, layer: WholeLayer, old: StoredLayer, size: int) -> StoredLayer:
        layer.require_known_order()
        sizes = {page.kernel_block_size for rank in self._manifest.ranks for page in rank.values()}
        if len(sizes - {None}) > 1:
            listed = ", ".join(map(str, sorted(size for size in sizes if size)))
            raise RecordingError(f"its layers have kernel blocks of several sizes ({listed})")
        has_planes = len(old.codec.record_bytes) > 1
        if old.kernel_pages > 1 or (has_planes and self._manifest.version == 1):
            raise RecordingError(f"the kernel of {layer.name} has a page size of its own")
        slots, rest = divmod(old.shape[0] * size, old.kernel_block_size or 1)
        if rest or slots % old.codec.tokens_per_tile:
            raise RecordingError(f"{layer.name} cannot have pages of {size} tokens")
        changes: dict[str, object] = {"kernel_block_size": size, "tokens_per_page": size}
        if old.cpu_isa:  # vLLM's CPU backend chooses between two that keep the same order.
            changes["cpu_isa"] = "vec16" if size % 32 or old.key_channels % 32 else "vec"
        return _resized(old, slots, old.shape[1]).model_copy(update=changes)

    def _write_prompt(self, prompt: RecordedPrompt, folder: RecordingFolder) -> None:
        # Verified, so that damage does not come out with a new checksum.
        sources = {r: self._recording.open(prompt, r, True) for r in range(len(prompt.files))}
        tokens = np.frombuffer(self._recording.tokens(prompt), "<i4").tolist()
        files = [
            PageFileWriter(folder.staging, rank, layers, tokens)
            for rank, layers in enumerate(self._ranks)
        ]
        for plan in self._plans:
            _write_layer(plan, prompt.tokens, sources, files)
        folder.add(prompt.id, prompt.tokens, [file.finish() for file in files])


def _resized(layer: StoredLayer, slots: int, heads: int) -> StoredLayer:
    head_slots, _, record_bytes = layer.page_shape
    page_shape = [head_slots // layer.shape[1] * heads, slots, record_bytes]
    shape = [slots, heads, layer.shape[2]]
    return layer.model_copy(update={"shape": shape, "page_shape": page_shape})


def _write_layer(
    plan: LayerPlan,
    prompt_tokens: int,
    sources: dict[int, MappedPages],
    files: list[PageFileWriter],
) -> None:
    source, old, new = plan.source, plan.source.stored, plan.target
    had = old.stored_pages(prompt_tokens)
    # A chunk is whole pages of both sizes.
    old_slots, new_slots = (1, 1) if plan.is_copied else (old.shape[0], new.shape[0])
    unit = math.lcm(old_slots, new_slots) // old_slots
    step = unit * max(1, CHUNK_BYTES // (unit * old.page_bytes * len(source.ranks)))
    for first in range(had.start // unit * unit, had.stop, step):
        stop = min(first + step, had.stop)
        stored = slice(max(0, first - had.start), stop - had.start)
        if plan.is_copied:
            shards = [sources[rank].pages(source.name)[stored] for rank in source.ranks]
        else:
            # Zeros stand for pages before a final window and after the prompt's end.
            padding = 0, 0, max(0, had.start - first) * old_slots, -stop % unit * old_slots
            planes = [torch.nn.functional.pad(p, padding) for p in source.records(sources, stored)]
            by_shard = zip(*(plane.chunk(len(plan.ranks)) for plane in planes), strict=True)
            shards = [new.pages_of(records) for records in by_shard]
        for rank, pages in zip(plan.ranks, shards, strict=True):
            for file in files[rank : rank + plan.ranks.step]:
                file.write(source.name, first * old_slots // new_slots, pages)
