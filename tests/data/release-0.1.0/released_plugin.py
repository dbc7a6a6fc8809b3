from collections.abc import Sequence

import torch
from pydantic import Field

from kvfill.plugins import BankStrategy, Layer, Pages, Strategy, StrategyOptions, hookimpl

# Each layer has a bank of its own, so these keep the total small.
VALUES_PER_BANK = 1 << 17
LEAST_PAGES = 2


class Outliers(BankStrategy):
    """Writes normal values, with a few key channels much larger than the rest."""

    name = "outliers"

    class Options(StrategyOptions):
        seed: int = Field(0, ge=0, lt=1 << 63, description="The same seed gives the same values.")
        channels: int = Field(4, ge=0, description="How many channels of each key are large.")
        scale: float = Field(20.0, gt=0, description="How many times larger they are.")

    options: Options

    def bank(self, layer: Layer) -> torch.Tensor:
        generator = torch.Generator().manual_seed(layer.key ^ self.options.seed)
        bank = torch.randn(pages_in_bank(layer), *layer.shape, generator=generator)
        # A recurrent state has no key channels, so it stays plain.
        large = torch.randperm(layer.key_channels, generator=generator)[: self.options.channels]
        bank[..., large] *= self.options.scale
        return bank

    def pick(self, layers: Sequence[Layer], pages: Pages) -> torch.Tensor:
        sizes = torch.tensor([[pages_in_bank(layer)] for layer in layers])
        return pages.seeds(layers, self.options.seed) % sizes


def pages_in_bank(layer: Layer) -> int:
    return max(LEAST_PAGES, VALUES_PER_BANK // layer.numel)


@hookimpl
def kvfill_strategies() -> list[type[Strategy]]:
    return [Outliers]
