"""The base classes of strategies. A strategy says what to write; it never touches the cache."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import BaseModel, ConfigDict

from kvfill.plugins.inputs import Cache, Fidelity, Layer, Offer, Pages, Request


class StrategyOptions(BaseModel):
    """A strategy's config. It refuses unknown keys, NaN, and a value of another JSON type."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, frozen=True, validate_default=True
    )


class Strategy:
    """The short path: subclass this and write `values`.

    The scheduler and each worker have an instance of their own, mostly in different processes.
    """

    name: ClassVar[str]
    Options: ClassVar[type[StrategyOptions]] = StrategyOptions
    writes: ClassVar[bool] = True
    """False to skip the prefill and leave the cache as it is."""

    def __init__(self, options: Any) -> None:
        """Keep this cheap: it also runs when a config is only being checked."""
        self.options = options

    def fidelities(self) -> set[Fidelity]:
        """Every fidelity that `offer` may return."""
        return {"synthetic"}

    def start_scheduler(self) -> None:
        """Prepare for `offer`."""

    def offer(self, request: Request) -> Offer:
        """Called once when a request arrives, and once after each preemption."""
        return Offer(request.fillable)

    def hold(self, offer: Offer) -> AbstractContextManager[object]:
        """Entered just before vLLM may admit the request, and left once it is filled or put off.

        Raise on entering if the offer no longer stands: the request then gets a real prefill.
        """
        return nullcontext()

    def start_worker(self, cache: Cache) -> None:
        """Prepare to fill. Raising here stops the engine's start."""

    def values(self, layer: Layer, pages: Pages) -> torch.Tensor:
        """Finite floats of shape `[len(pages), *layer.shape]`."""
        raise NotImplementedError("it must define values(), or subclass BankStrategy")


@dataclass(frozen=True)
class SeededPicks:
    """A layer's picks are `pages.seeds(layer, seed) % count`, where `count` is a power of 2."""

    count: int
    seed: int = 0


class BankStrategy(Strategy):
    """The fast path: values that are made and encoded once, and picked from in each step."""

    def bank(self, layer: Layer) -> torch.Tensor:
        """Finite floats: whole pages `[count, *layer.shape]`, or a flat `[count]` stream.

        Called once for each layer. Layers that return the same tensor share its memory.
        """
        raise NotImplementedError("it must define bank()")

    def pick(self, layers: Sequence[Layer], pages: Pages) -> torch.Tensor:
        """An int64 tensor `[len(layers), len(pages)]` of indices into each layer's bank.

        In a flat bank the index is where the page starts, and is rounded down to an alignment.
        The engine asks only about layers that have no `seeded_picks`.
        """
        picks = []
        for layer in layers:
            if (seeded := self.seeded_picks(layer)) is None:
                raise NotImplementedError("it must define pick(), or seeded_picks()")
            picks.append(pages.seeds(layer, seeded.seed) % seeded.count)
        return torch.stack(picks)

    def seeded_picks(self, layer: Layer) -> SeededPicks | None:
        """Called once for each layer. The kernel works such picks out, which spares the host."""
        return None


class RawStrategy(Strategy):
    """For pages that an engine itself wrote. They are copied as they are, with no encoding."""

    def buffers(self) -> Sequence[torch.Tensor]:
        """Flat uint8 tensors on the host, such as mapped files. Called once."""
        raise NotImplementedError("it must define buffers()")

    def locate(self, layers: Sequence[Layer], pages: Pages) -> tuple[torch.Tensor, torch.Tensor]:
        """Each page's buffer `[len(pages)]` and its byte offsets `[len(layers), len(pages)]`.

        The buffers may also have a row for each layer.
        """
        raise NotImplementedError("it must define locate()")
