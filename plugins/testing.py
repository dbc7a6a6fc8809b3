"""The conformance kit: pytest checks for a strategy, which need neither vLLM nor a GPU.

class TestMine(StrategyConformance):
    strategy = Mine
"""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar

import pytest
import torch

from kvfill.core.cache.page_format import LayerKind
from kvfill.plugins import checks
from kvfill.plugins.inputs import Cache, Layer, Pages, Request
from kvfill.plugins.options import validate
from kvfill.plugins.recording import Recording
from kvfill.plugins.replay import ReplayStrategy
from kvfill.plugins.strategy import BankStrategy, RawStrategy, Strategy

__all__ = ["StrategyConformance"]


def _layer(
    name: str, kind: LayerKind, shape: tuple[int, ...], dtype: torch.dtype, key_channels: int = 0
) -> Layer:
    page_bytes = torch.Size(shape).numel() * dtype.itemsize
    return Layer(
        name=name,
        kind=kind,
        shape=shape,
        dtype=dtype,
        key_channels=key_channels,
        page_bytes=page_bytes,
    )


SAMPLES = {
    "attention": [
        _layer(f"attn.{i}", "attention", (16, 4, 128), torch.bfloat16, 64) for i in (0, 1)
    ],
    "mla": [
        _layer("mla.0", "mla", (64, 1, 576), torch.bfloat16, 576),
        _layer("mla.0.indexer", "indexer", (64, 1, 128), torch.float8_e4m3fn, 128),
    ],
    "mamba": [
        _layer("mixer.0.state0", "state", (3, 288), torch.bfloat16),
        _layer("mixer.0.state1", "state", (8, 32, 16), torch.float32),
    ],
    "fp8": [_layer("fp8.0", "attention", (32, 2, 256), torch.float8_e4m3fn, 128)],
}
each_sample = pytest.mark.parametrize("sample", SAMPLES)


class StrategyConformance:
    """Subclass this in a test file, under a name that starts with `Test`, and set `strategy`."""

    strategy: ClassVar[type[Strategy]]
    options: ClassVar[Mapping[str, Any]] = {}
    recording: ClassVar[str | PathLike[str] | None] = None
    """A recording's folder. Its layers and prompts then stand in for the kit's own."""

    def make_strategy(self) -> Strategy:
        """Override this where the options need files."""
        return self.strategy(validate(self.strategy.Options, self.options, "options"))

    def make_layers(self, sample: str) -> list[Layer]:
        """One group's layers. Override this for a strategy that suits only certain layers."""
        if self.recording is None:
            return SAMPLES[sample]
        layers = [layer for layer in self._cache().layers if _sample_of(layer) == sample]
        if not layers:
            pytest.skip(f"the recording has no {sample} layer")
        span = layers[0].encoding["tokens_per_page"]
        return [layer for layer in layers if layer.encoding["tokens_per_page"] == span]

    def test_offers_are_valid_and_repeatable(self) -> None:
        sizes = (1, 0), (2, 0), (1, 9), (5000, 0), (100, 30)
        cases = [(list(range(length)), generated) for length, generated in sizes]
        if self.recording is not None:
            cases += [(prompt, 0) for prompt in Recording(self.recording).prompts[:3]]
        for prompt, generated in cases:
            offers = []
            for _ in range(2):
                strategy = self.make_strategy()
                strategy.start_scheduler()
                request = Request(prompt=prompt, generated=generated)
                offers.append(checks.ask_offer(strategy, request))
            assert offers[0] == offers[1], "two instances made different offers for one request"

    @each_sample
    def test_shapes_dtypes_and_finite_values(self, sample: str) -> None:
        pages = self._pages(sample)
        for some in (pages, pages[:1]):
            self._fill(sample, some)  # It raises what the engine would.

    @each_sample
    def test_repeatable(self, sample: str) -> None:
        pages = self._pages(sample)
        generator_state = torch.get_rng_state()
        first = self._fill(sample, pages)
        assert torch.equal(first, self._fill(sample, pages)), "two instances gave different values"
        untouched = torch.equal(generator_state, torch.get_rng_state())
        assert untouched, "it used torch's global generator, which the engine samples from"

    @each_sample
    def test_independent_of_order(self, sample: str) -> None:
        pages = self._pages(sample)
        together = self._fill(sample, pages)
        backwards = torch.arange(len(pages)).flip(0)
        apart = self._fill(sample, *(pages[index : index + 1] for index in backwards.tolist()))
        assert torch.equal(apart[backwards], together), "values depend on the batch or its order"

    @each_sample
    def test_independent_of_block_ids(self, sample: str) -> None:
        pages = self._pages(sample)
        moved = Pages(block_ids=pages.block_ids + 17, positions=pages.positions, keys=pages.keys)
        same = torch.equal(self._fill(sample, pages), self._fill(sample, moved))
        assert same, "values depend on block IDs, which change from run to run"

    def _cache(self) -> Cache:
        return (
            Cache(layers=[])
            if self.recording is None
            else Recording(self.recording).recorded_cache()
        )

    def _pages(self, sample: str) -> Pages:
        """Pages of a few requests, with the keys that the strategy gives them."""
        strategy = self.make_strategy()
        strategy.start_scheduler()
        requests = [Request(prompt=list(range(first, 200))) for first in range(3)]
        if self.recording is not None:
            requests += [Request(prompt=prompt) for prompt in Recording(self.recording).prompts[:3]]
        keys = torch.tensor([checks.ask_offer(strategy, request).key for request in requests])
        positions = torch.tensor([0] if sample == "mamba" else [0, 1, 2, 9000])
        return Pages(
            block_ids=torch.arange(len(keys) * len(positions)) * 3 + 1,
            positions=positions.repeat(len(keys)),
            keys=keys.repeat_interleave(len(positions)),
        )

    def _fill(self, sample: str, *steps: Pages) -> torch.Tensor:
        """What a new instance gives for these steps: a row for each page, over all the layers."""
        strategy, layers = self.make_strategy(), self.make_layers(sample)
        cache = replace(self._cache(), layers=layers)
        with checks.blamed_on(strategy, "start_worker"):
            strategy.start_worker(cache)
            if isinstance(strategy, ReplayStrategy):
                strategy.open_pages(cache)
        # A `ReplayStrategy` has no say in a page once it has made its offer.
        if not strategy.writes or isinstance(strategy, ReplayStrategy):
            return torch.empty(sum(map(len, steps)), 0)
        return torch.cat([torch.cat(_answers(strategy, layers, pages), dim=1) for pages in steps])


def _sample_of(layer: Layer) -> str:
    if layer.kind == "attention":
        return "fp8" if layer.dtype.itemsize == 1 else "attention"
    return "mamba" if layer.kind in ("state", "ring") else "mla"


def _answers(strategy: Strategy, layers: list[Layer], pages: Pages) -> list[torch.Tensor]:
    """For each layer, a row for each page."""
    if isinstance(strategy, BankStrategy):
        banks = [checks.ask_bank(strategy, layer) for layer in layers]
        last_picks = torch.tensor(list(map(checks.last_pick, banks, layers)))
        picks = checks.ask_picks(strategy, layers, pages, last_picks)
        for layer, last_pick, chosen in zip(layers, last_picks.tolist(), picks, strict=True):
            if seeded := checks.ask_seeded_picks(strategy, layer, last_pick):
                agree = torch.equal(chosen, pages.seeds(layer, seeded.seed) % seeded.count)
                assert agree, f"pick() and seeded_picks() disagree on {layer.name}"
        return [
            (bank.unfold(0, layer.numel, 1) if bank.ndim == 1 else bank.flatten(1))[chosen].double()
            for bank, layer, chosen in zip(banks, layers, picks, strict=True)
        ]
    if isinstance(strategy, RawStrategy):
        buffers = checks.ask_buffers(strategy)
        sizes = torch.tensor([len(buffer) for buffer in buffers])
        which, offsets = checks.ask_locations(strategy, layers, pages, sizes)
        return [
            torch.stack(
                [
                    buffers[i][at : at + layer.page_bytes]
                    for i, at in zip(indices, starts, strict=True)
                ]
            )
            for layer, indices, starts in zip(
                layers, which.expand_as(offsets), offsets, strict=True
            )
        ]
    return [checks.ask_values(strategy, layer, pages).flatten(1).double() for layer in layers]
