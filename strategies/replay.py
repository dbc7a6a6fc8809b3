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

FIDELITY_OF_A_MISS: dict[str, list[Fidelity]] = {
    "tile": ["tiled"],
    "stitch": ["stitched"],
    "prefill": [],
}


class Replay(RawStrategy):
    """Writes real KV from a folder that `kvfill record` made."""

    name = "replay"

    class Options(StrategyOptions):
        path: str = Field(min_length=1, description="The recording's folder, on every node.")
        on_miss: Literal["tile", "stitch", "prefill"] = Field(
            "tile",
            description="For a prompt that was not recorded: repeat a recorded one's pages, stitch "
            "recorded ones into a context of its length, or let the engine compute it.",
        )
        max_computed_tokens: int = Field(
            2048,
            ge=0,
            description="The most tokens that the engine computes after a recorded prefix, "
            "where the prompt would otherwise be tiled or stitched.",
        )
        bank_mib: int = Field(
            2048,
            ge=0,
            le=1 << 20,
            description="The most that a device keeps of the recording. Stitched contexts are "
            "copied from a quarter of it.",
        )
        verify: bool = Field(True, description="Check every byte's checksum at start-up.")

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._recording = Recording(options.path)
        if not self._recording.prompts:
            raise StrategyError(f"the recording in {options.path} holds no prompt")
        stitches = options.on_miss == "stitch"
        self._stitching = self._recording.stitching(options.bank_mib) if stitches else None

    def fidelities(self) -> set[Fidelity]:
        return {"exact", *FIDELITY_OF_A_MISS[self.options.on_miss]}

    def start_scheduler(self) -> None:
        self._recording.start_serving()
        self._tileable = self._recording.prompts_with_a_full_page()
        if not self._tileable and self.options.on_miss == "tile":
            self._tileable = list(range(len(self._recording.prompts)))
            logger.warning("no recorded prompt fills a page, so tiled pages are partly zeros.")
        if self._stitching:
            self._endings = self._recording.ending_index(self._stitching)
            self._recording.warn_of_unrotated_layers()

    def offer(self, request: Request) -> Offer:
        """The key is the recorded prompt's index, doubled, plus 1 if it is to be tiled.

        A stitched context's is negative.
        """
        prefills = self.options.on_miss == "prefill"
        ending = self._endings.longest_ending(request.prompt_bytes) if self._stitching else None
        if prefix := None if request.adapter else self._recording.longest_prefix(request):
            rest = len(request.prompt) - 1 - prefix.tokens
            one_more_turn = rest < prefix.tokens and rest <= self.options.max_computed_tokens
            # What it has generated since is recomputed too, so that the output stays exact.
            if prefills or not rest or (one_more_turn and not ending):
                return Offer(prefix.tokens, "exact", 2 * prefix.prompt_index)
        if prefills:
            return Offer(0)
        if self._stitching:
            passage, end = ending or self._stitching.ending_for(request.key)
            key = self._stitching.key(request.fillable, passage, end, request.prompt[-1])
            return Offer(request.fillable, "stitched", key)
        index = self._tileable[request.key % len(self._tileable)]
        return Offer(request.fillable, "tiled", 2 * index + 1)

    @contextmanager
    def hold(self, offer: Offer) -> Iterator[None]:
        key = offer.key or 0
        index = key // 2 if key >= 0 else int(self._prompt_indices(torch.tensor([key])))
        try:
            with self._recording.hold(index):
                yield
        except ValueError:  # Its files have changed, so later requests are tiled from the others.
            self._tileable = [other for other in self._tileable if other != index] or [index]
            raise

    def start_worker(self, cache: Cache) -> None:
        verify, bank_mib = self.options.verify, self.options.bank_mib
        self._pages = self._recording.raw_pages(cache, verify, bank_mib, self._stitching)

    def buffers(self) -> Sequence[torch.Tensor]:
        return self._pages

    def locate(self, layers: Sequence[Layer], pages: Pages) -> tuple[torch.Tensor, torch.Tensor]:
        """Of a stitched context, only the recurrent states are asked for."""
        names, prompts = [layer.name for layer in layers], self._prompt_indices(pages.keys)
        return self._pages.locate(names, prompts, pages.positions, tiled=pages.keys % 2)

    def _prompt_indices(self, keys: torch.Tensor) -> torch.Tensor:
        indices = keys // 2
        if self._stitching:
            stitched = keys < 0
            indices[stitched] = torch.tensor(
                self._stitching.stitches(keys[stitched].numpy()).passage
            )
        return indices


@hookimpl
def kvfill_strategies() -> list[type[Strategy]]:
    return [Replay]
