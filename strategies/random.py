from collections.abc import Sequence

import torch
from pydantic import Field

from kvfill.plugins import BankStrategy, Cache, Layer, Pages, Strategy, StrategyOptions, hookimpl

# Where a page may start. More would make equal pages rarer still, but the bank would no longer
# be read from the processor's cache.
STARTS = 1 << 22
DRAW = 1 << 16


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
        generator = torch.Generator().manual_seed(self.options.seed)
        draws = torch.empty(-(-size // DRAW), DRAW)
        # Draws of one size make the stream the same whichever layers this worker holds.
        for draw in draws:
            draw.normal_(generator=generator)
        self._stream = draws.view(-1).mul_(self.options.std).add_(self.options.mean).nan_to_num_()

    def bank(self, layer: Layer) -> torch.Tensor:
        return self._stream

    def pick(self, layers: Sequence[Layer], pages: Pages) -> torch.Tensor:
        return pages.seeds(layers, self.options.seed).bitwise_and_(STARTS - 1)


@hookimpl
def kvfill_strategies() -> list[type[Strategy]]:
    return [Random]
