import torch
from pydantic import Field

from kvfill.plugins import (
    BankStrategy,
    Cache,
    Layer,
    Offer,
    Request,
    SeededPicks,
    Strategy,
    StrategyOptions,
    hookimpl,
)

LARGEST = torch.finfo(torch.float32).max


class Constant(BankStrategy):
    """Writes one value everywhere.

    A GPU draws less power on equal values, so it can decode a few percent faster than on real KV.
    """

    name = "constant"

    class Options(StrategyOptions):
        value: float = Field(0.015, description="The value to write.")

    options: Options

    def offer(self, request: Request) -> Offer:
        return Offer(request.fillable, key=0)  # The prompt makes no difference: do not hash it.

    def start_worker(self, cache: Cache) -> None:
        value = max(-LARGEST, min(self.options.value, LARGEST))
        self._page = torch.full((max(layer.numel for layer in cache.layers),), value)

    def bank(self, layer: Layer) -> torch.Tensor:
        return self._page

    def seeded_picks(self, layer: Layer) -> SeededPicks:
        return SeededPicks(count=1)


@hookimpl
def kvfill_strategies() -> list[type[Strategy]]:
    return [Constant]
