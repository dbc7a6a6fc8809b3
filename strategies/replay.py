from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field

from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.index import PromptIndex
from kvfill.core.recording.reader import Recording
from kvfill.plugins import (
    Cache,
    Fidelity,
    Layer,
    Offer,
    Pages,
    RawStrategy,
    Request,
    Strategy,
    StrategyOptions,
    hookimpl,
    logger,
)


class Replay(RawStrategy):
    """Writes real KV from a folder that `kvfill record` made."""

    name = "replay"

    class Options(StrategyOptions):
        path: str = Field(min_length=1, description="The recording's folder, on every node.")
        on_miss: Literal["tile", "prefill"] = Field(
            "tile",
            description="For a prompt that was not recorded: repeat a recorded one's pages, or "
            "let the engine compute it.",
        )
        verify: bool = Field(True, description="Check every byte's checksum at start-up.")

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._recording = Recording(Path(options.path).expanduser())
        self._prompts = self._recording.manifest.prompts
        if not self._prompts:
            raise RecordingError(f"the recording in {options.path} holds no prompt")

    def fidelities(self) -> set[Fidelity]:
        return {"exact", "tiled"} if self.options.on_miss == "tile" else {"exact"}

    def start_scheduler(self) -> None:
        manifest = self._recording.manifest
        tokens = map(self._recording.tokens, self._prompts)
        self._index = PromptIndex(tokens, prefixes_match=not manifest.has_state)
        page = max(page.tokens_per_page or 1 for rank in manifest.ranks for page in rank.values())
        self._tileable = [i for i, prompt in enumerate(self._prompts) if prompt.tokens > page]
        if not self._tileable and self.options.on_miss == "tile":
            self._tileable = list(range(len(self._prompts)))
            logger.warning(
                "no recorded prompt fills a page of %d tokens, so tiled pages are partly zeros.",
                page,
            )

    def offer(self, request: Request) -> Offer:
        """The key is the recorded prompt's index, doubled, plus 1 if it is to be tiled."""
        entry = None if request.adapter else self._index.find(request.prompt_bytes)
        if entry is not None:
            # What it has generated since is recomputed, so that the output stays exact.
            return Offer(len(request.prompt) - 1, "exact", 2 * entry)
        if self.options.on_miss == "prefill":
            return Offer(0)
        entry = self._tileable[request.key % len(self._tileable)]
        return Offer(request.fillable, "tiled", 2 * entry + 1)

    def start_worker(self, cache: Cache) -> None:
        layers = {layer.name: layer.encoding for layer in cache.layers}
        self._recording.check_suits(cache.rank, cache.identity(), layers)
        self._files = self._recording.open_rank(cache.rank, self.options.verify)
        self._row_of = {name: row for row, name in enumerate(layers)}
        self._starts = torch.tensor(
            [[file.tensors[name].start for file in self._files] for name in layers]
        )
        self._recorded_tokens = torch.tensor([prompt.tokens - 1 for prompt in self._prompts])

    def buffers(self) -> Sequence[torch.Tensor]:
        return [file.data for file in self._files]

    def locate(self, layers: Sequence[Layer], pages: Pages) -> tuple[torch.Tensor, torch.Tensor]:
        entries, tiled = pages.keys // 2, pages.keys % 2
        span = layers[0].encoding["tokens_per_page"]  # the same throughout a group
        if span:
            # Tiling leaves out the last page unless it is full. An exact request wraps too, but
            # only in the unused end of a split block.
            tokens = self._recorded_tokens[entries] + (1 - tiled) * (span - 1)
            positions = pages.positions % (tokens // span).clamp_(min=1)
        else:
            positions = torch.zeros_like(entries)
        rows = torch.tensor([[self._row_of[layer.name]] for layer in layers])
        sizes = torch.tensor([[layer.page_bytes] for layer in layers])
        return entries, self._starts[rows, entries].addcmul_(sizes, positions)


@hookimpl
def kvfill_strategies() -> list[type[Strategy]]:
    return [Replay]
