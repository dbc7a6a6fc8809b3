"""Reads a folder that `kvfill record` made."""

import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import overload

import torch

from kvfill.core.cache.page_format import PageFormat
from kvfill.core.recording import reader
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.heads import WholeLayer, whole_layers
from kvfill.core.recording.replay.endings import EndingIndex
from kvfill.core.recording.replay.index import Prefix, PromptIndex
from kvfill.core.recording.replay.raw_pages import RawPages
from kvfill.core.recording.replay.stitching import Stitching
from kvfill.core.recording.replay.watch import WatchedFile
from kvfill.core.recording.suitability import check_suits
from kvfill.log import logger
from kvfill.plugins.inputs import Cache, Layer, Request, layer_of


class Recording:
    """`layers`, `prompts` and `values` are public, and need neither vLLM nor a GPU.

    Opening one reads only its manifest. The other members are what `replay` is made of.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._files = reader.RecordingReader(Path(path).expanduser())
        self._manifest = self._files.manifest
        self._watched: list[list[WatchedFile]] = []
        self.prompts: Sequence[list[int]] = _Prompts(self._files)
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
        files = {rank: self._files.open(prompt, rank, verify=False) for rank in layer.ranks}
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

    def prompts_with_a_full_page(self) -> list[int]:
        prompts = enumerate(self._manifest.prompts)
        return [index for index, prompt in prompts if prompt.tokens > self._tokens_per_page]

    def start_serving(self) -> None:
        """Index the prompts, and note what each file that this machine has is like now."""
        manifest = self._manifest
        self._watched = [[] for _ in manifest.prompts]
        for prompt, watched in zip(manifest.prompts, self._watched, strict=True):
            for path in dict.fromkeys(file.path for file in prompt.files):
                with suppress(FileNotFoundError):  # A node needs only the files of its own ranks.
                    watched.append(WatchedFile(self._files.folder / path))
        prompts = ((self._files.tokens(p), manifest.can_cut(p)) for p in manifest.prompts)
        self._index = PromptIndex(prompts, self._tokens_per_page)

    def longest_prefix(self, request: Request) -> Prefix | None:
        return self._index.longest_prefix(request.prompt_bytes)

    def stitching(self, bank_mib: int) -> Stitching:
        return Stitching(self._manifest, bank_mib)

    def ending_index(self, stitching: Stitching) -> EndingIndex:
        manifest = self._manifest
        prompts = ((self._files.tokens(p), manifest.can_cut(p)) for p in manifest.prompts)
        return EndingIndex(stitching, prompts)

    def warn_of_unrotated_layers(self) -> None:
        manifest = self._manifest
        layers = {n for rank in manifest.ranks for n, one in rank.items() if one.tokens_per_page}
        if unknown := sorted(layers - manifest.rotary_rules.keys()):
            if manifest.rotary is None:
                why = "it is older than rotary rules. Record it again, in a new folder"
            else:
                why = f"no known rotary rule explains the keys of {unknown[0]}"
            logger.warning(
                "stitched KV is copied unrotated in %d of %d attention layers, which makes it "
                "less like a real prefill's. The recording in %s cannot place them: %s.",
                len(unknown),
                len(layers),
                self._files.folder,
                why,
            )

    @contextmanager
    def hold(self, prompt_index: int) -> Iterator[None]:
        """Raises unless the prompt's files are as they were, and keeps them so meanwhile."""
        with ExitStack() as stack:
            for file in self._watched[prompt_index]:
                stack.enter_context(file.held())
            yield

    def raw_pages(
        self, cache: Cache, verify: bool, bank_mib: int, stitching: Stitching | None
    ) -> RawPages:
        """The pages for a worker's cache. It is refused if they would be wrong there."""
        layers = {layer.name: PageFormat.model_validate(layer.encoding) for layer in cache.layers}
        identity = cache.identity()
        check_suits(self._files, cache.rank, identity, layers)
        if (unchecked := self._manifest.unchecked(identity)) and cache.rank == 0:
            logger.warning(
                "the recording in %s is of format 1, so these are unchecked: %s. If one differs, "
                "its KV is not exact. Record it again to have them checked.",
                self._files.folder,
                "; ".join(unchecked),
            )
        return RawPages(self._files, cache.rank, list(layers), verify, bank_mib << 20, stitching)

    @cached_property
    def _whole_layers(self) -> dict[str, WholeLayer]:
        try:
            return {layer.name: layer for _, layer in whole_layers(self._files)}
        except RecordingError as error:
            raise RecordingError(f"cannot read {self._files.folder} by layer: {error}") from None

    @cached_property
    def _tokens_per_page(self) -> int:
        ranks = self._manifest.ranks
        return max(layer.tokens_per_page or 1 for rank in ranks for layer in rank.values())


class _Prompts(Sequence[list[int]]):
    """Read when they are asked for, since all of them may not fit in memory as lists."""

    def __init__(self, files: reader.RecordingReader) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files.manifest.prompts)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> list[int] | list[list[int]]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        return array("i", self._files.tokens(self._files.manifest.prompts[index])).tolist()
