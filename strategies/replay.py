from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from pydantic import Field

from kvfill.plugins import (
    Cache,
    Fidelity,
    Layer,
    Offer,
    Pages,
    RawStrategy,
    Recording,
    Request,
    Strategy,
    StrategyError,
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
        max_computed_tokens: int = Field(
            2048,
            ge=0,
            description="The most tokens that the engine computes after a recorded prefix, "
            "where the prompt would otherwise be tiled.",
        )
        verify: bool = Field(True, description="Check every byte's checksum at start-up.")

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._recording = Recording(options.path)
        if not self._recording.prompts:
            raise StrategyError(f"the recording in {options.path} holds no prompt")

    def fidelities(self) -> set[Fidelity]:
        return {"exact", "tiled"} if self.options.on_miss == "tile" else {"exact"}

    def start_scheduler(self) -> None:
        self._recording.start_serving()
        self._tileable = self._recording.prompts_with_a_full_page()
        if not self._tileable and self.options.on_miss == "tile":
            self._tileable = list(range(len(self._recording.prompts)))
            logger.warning("no recorded prompt fills a page, so tiled pages are partly zeros.")

    def offer(self, request: Request) -> Offer:
        """The key is the recorded prompt's index, doubled, plus 1 if it is to be tiled."""
        tiles = self.options.on_miss == "tile"
        if prefix := None if request.adapter else self._recording.longest_prefix(request):
            rest = len(request.prompt) - 1 - prefix.tokens
            # What it has generated since is recomputed too, so that the output stays exact.
            if not tiles or (rest < prefix.tokens and rest <= self.options.max_computed_tokens):
                return Offer(prefix.tokens, "exact", 2 * prefix.prompt_index)
        if not tiles:
            return Offer(0)
        index = self._tileable[request.key % len(self._tileable)]
        return Offer(request.fillable, "tiled", 2 * index + 1)

    @contextmanager
    def hold(self, offer: Offer) -> Iterator[None]:
        index = (offer.key or 0) // 2
        try:
            with self._recording.hold(index):
                yield
        except ValueError:  # Its files have changed, so later requests are tiled from the others.
            self._tileable = [other for other in self._tileable if other != index] or [index]
            raise

    def start_worker(self, cache: Cache) -> None:
        self._pages = self._recording.raw_pages(cache, self.options.verify)

    def buffers(self) -> Sequence[torch.Tensor]:
        return self._pages.buffers

    def locate(self, layers: Sequence[Layer], pages: Pages) -> tuple[torch.Tensor, torch.Tensor]:
        names = [layer.name for layer in layers]
        return self._pages.locate(names, pages.keys // 2, pages.positions, tiled=pages.keys % 2)


@hookimpl
def kvfill_strategies() -> list[type[Strategy]]:
    return [Replay]
