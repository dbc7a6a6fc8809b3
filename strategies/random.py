from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import Field

from kvfill.plugins import (
    BankStrategy,
    Cache,
    Layer,
    Pages,
    SeededPicks,
    Strategy,
    StrategyOptions,
    hookimpl,
)

# Where a page may start. More would make equal pages rarer still, but the bank would no longer
# be read from the processor's cache.
STARTS = 1 << 22
DRAW = 1 << 16
# Equal keys tie a sparse indexer's top-k scores, so it gets a stream of this many keys to itself.
INDEXER_KEYS = 1 << 18


class Random(BankStrategy):
    """Writes normal values that depend on the seed, the prompt, the layer and the position."""

    name = "random"

    class Options(StrategyOptions):
        seed: int = Field(0, ge=0, lt=1 << 63, description="The same seed gives the same values.")
        mean: float = Field(0.0, description="The mean of the values.")
        std: float = Field(1.0, ge=0, description="Their standard deviation.")

    options: Options

    def start_worker(self, cache: Cache) -> None:
        size = STARTS + max(layer.numel for layer in cache.layers)
        self._stream = self._draw(size, torch.float32)
        indexers = [layer for layer in cache.layers if layer.kind == "indexer"]
        if indexers:
            size = max(INDEXER_KEYS * layer.shape[-1] + layer.numel for layer in indexers)
            self._indexer_stream = self._draw(size, torch.bfloat16)

    def bank(self, layer: Layer) -> torch.Tensor:
        return self._indexer_stream if layer.kind == "indexer" else self._stream

    def seeded_picks(self, layer: Layer) -> SeededPicks | None:
        return None if layer.kind == "indexer" else SeededPicks(STARTS, self.options.seed)

    def pick(self, layers: Sequence[Layer], pages: Pages) -> torch.Tensor:
        picks = self._consecutive_keys(layers, pages)
        if rows := [row for row, layer in enumerate(layers) if layer.kind != "indexer"]:
            picks[rows] = super().pick([layers[row] for row in rows], pages)
        return picks

    def _consecutive_keys(self, layers: Sequence[Layer], pages: Pages) -> torch.Tensor:
        """A context reads on from a random key, since random pages would overlap."""
        first_pages = replace(pages, positions=torch.zeros_like(pages.positions))
        channels = torch.tensor([[layer.shape[-1]] for layer in layers])
        keys_per_page = torch.tensor([[layer.numel] for layer in layers]) // channels
        keys = first_pages.seeds(layers, self.options.seed) + keys_per_page * pages.positions
        return keys.bitwise_and_(INDEXER_KEYS - 1).mul_(channels)

    def _draw(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.options.seed)
        draws, draw = torch.empty(-(-size // DRAW), DRAW, dtype=dtype), torch.empty(DRAW)
        # Draws of one size make the stream the same whichever layers this worker holds.
        for row in draws:
            row.copy_(
                draw.normal_(generator=generator).mul_(self.options.std).add_(self.options.mean)
            )
        return draws.view(-1).nan_to_num_()


@hookimpl
def kvfill_strategies() -> list[type[Strategy]]:
    return [Random]
