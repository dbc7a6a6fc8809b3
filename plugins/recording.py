"""Reads a folder that `kvfill record` made."""

import os
from array import array
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import overload

import torch

from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.heads import WholeLayer, whole_layers
from kvfill.core.recording.reader import RecordingReader
from kvfill.plugins.inputs import Cache, Layer, layer_of


class Recording:
    """`layers`, `prompts` and `values` are public, and need neither vLLM nor a GPU.

    Opening one reads only its manifest.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._reader = RecordingReader(Path(path).expanduser())
        self._manifest = self._reader.manifest
        self.prompts: Sequence[list[int]] = _Prompts(self._reader)
        """Each prompt's token IDs."""

    @cached_property
    def layers(self) -> Sequence[Layer]:
        """The model's layers, each with all of its heads, however many ranks recorded it."""
        described = []
        for name, layer in self._whole_layers.items():
            page = layer.stored.page_format
            if page.kind != "state" and len(layer.ranks) > 1:
                head_slots, *rest = page.page_shape
                joined = {"shape": [page.shape[0], layer.heads, page.shape[2]]}
                joined["page_shape"] = [head_slots * len(layer.ranks), *rest]
                page = page.model_copy(update=joined)
            described.append(layer_of(name, page))
        return described

    def values(self, prompt_index: int, layer_name: str) -> torch.Tensor:
        """Float32 `[tokens, heads, channels]`, up to the prompt's last token but one.

        A recurrent state has its own shape.
        """
        if layer_name not in self._whole_layers:
            known = ", ".join(list(self._whole_layers)[:3])
            raise RecordingError(f"the recording has no layer {layer_name!r}; it has {known}, ...")
        layer, prompt = self._whole_layers[layer_name], self._manifest.prompts[prompt_index]
        stored = layer.stored
        files = {rank: self._reader.open(prompt, rank, verify=False) for rank in layer.ranks}
        if stored.kind == "state" and len(files) == 1 and stored.format != "opaque":
            return stored.decode(files[layer.ranks[0]].pages(layer_name))[0]
        layer.require_known_order()
        values = stored.codec.decode(layer.records(files, slice(None))).transpose(0, 1)
        span = stored.tokens_per_page or 1
        before = stored.stored_pages(prompt.tokens).start * span
        first = max(0, prompt.tokens - 1 - (stored.final_window or prompt.tokens))
        # A compressed cache has one slot for several tokens.
        start, stop = ((at - before) * stored.shape[0] // span for at in (first, prompt.tokens - 1))
        return values[start:stop].contiguous()

    def recorded_cache(self) -> Cache:
        """The first rank of the engine that made it."""
        stored = self._manifest.ranks[0].items()
        layers = [layer_of(name, layer.page_format) for name, layer in stored]
        return Cache(layers=layers, identity=lambda: self._manifest.valid_for)

    @cached_property
    def _whole_layers(self) -> dict[str, WholeLayer]:
        try:
            return {layer.name: layer for _, layer in whole_layers(self._reader)}
        except RecordingError as error:
            raise RecordingError(f"cannot read {self._reader.folder} by layer: {error}") from None


class _Prompts(Sequence[list[int]]):
    """Read when they are asked for, since all of them may not fit in memory as lists."""

    def __init__(self, reader: RecordingReader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return len(self._reader.manifest.prompts)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> list[int] | list[list[int]]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        return array("i", self._reader.tokens(self._reader.manifest.prompts[index])).tolist()
