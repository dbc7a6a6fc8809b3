"""Turns a strategy's answers for one group's pages into the writer's work: a class for each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from kvfill.core.cache.resolver import CacheLayer, ResolvedGroup
from kvfill.core.fill.banks import Plane, encode_bank, problems_with
from kvfill.core.fill.plan import GroupPlan, PlannedPages
from kvfill.core.writer import Bank, Banks, BankTransfer, Buffers, Targets, Transfer, Work
from kvfill.core.writer.bus import HOST
from kvfill.log import logger
from kvfill.plugins import BankStrategy, Pages, RawStrategy, SeededPicks, Strategy, checks
from kvfill.plugins.hashing import page_words
from kvfill.plugins.inputs import seed_factor

# The most values that `Strategy.values` is asked for at once, unless one page has more.
VALUES_PER_CALL = 1 << 20


class Source(Protocol):
    """Says where the bytes of some layers' pages come from."""

    targets: Targets

    def entries_per_page(self, plan: GroupPlan) -> int:
        """In the tables of its work."""
        return len(self.targets) + 1

    def work(self, plan: GroupPlan, pages: PlannedPages) -> Iterator[Work]: ...


class EncodedLayer(NamedTuple):
    target: CacheLayer
    planes: list[Plane]
    last_pick: int
    seeded: SeededPicks | None


class BankCache:
    """Encodes each bank once for each format that it is used in."""

    def __init__(self, strategy: BankStrategy) -> None:
        self.strategy = strategy
        self.problems: list[str] = []
        # Holding the bank keeps its id from being reused.
        self._encoded: dict[object, tuple[torch.Tensor, list[Plane]]] = {}
        self._checked: set[object] = set()

    def encode(self, target: CacheLayer) -> EncodedLayer:
        bank = checks.ask_bank(self.strategy, target.layer)
        codec, device = target.page_format.codec, target.view.device
        key = (id(bank), device, codec.dtype if bank.ndim == 1 and codec.is_elementwise else codec)
        if key not in self._encoded:
            self._encoded[key] = bank, encode_bank(bank, target.page_format, device)
        if (use := (key, target.layer.kind, target.page_format.keeps_order)) not in self._checked:
            self._checked.add(use)
            self.problems += problems_with(bank, target)
        last_pick = checks.last_pick(bank, target.layer)
        seeded = checks.ask_seeded_picks(self.strategy, target.layer, last_pick)
        return EncodedLayer(target, self._encoded[key][1], last_pick, seeded)


class SeededSource(Source):
    """Pages that the kernel picks from banks, by a word for each page that all layers share."""

    def __init__(self, banks: Banks, seed: int = 0) -> None:
        self.targets, self._banks, self._seed = banks.targets, banks, seed
        self._has_choice = any(bank.mask for bank in banks.banks)

    def entries_per_page(self, plan: GroupPlan) -> int:
        return 2

    def work(self, plan: GroupPlan, pages: PlannedPages) -> Iterator[Work]:
        if self._has_choice:
            words = page_words(pages.keys, pages.positions, self._seed)
        else:
            words = np.zeros_like(pages.rows)
        yield BankTransfer(self._banks, pages.rows, words[None])


class PickedSource(Source):
    """Pages that a strategy picks from its banks inside the step."""

    def __init__(self, strategy: BankStrategy, layers: Sequence[EncodedLayer]) -> None:
        self._strategy, self._banks = strategy, _banks_of(layers)
        self.targets = self._banks.targets
        self._layers = [each.target.layer for each in layers]
        self._last_picks = torch.tensor([each.last_pick for each in layers])
        self._layer_of_plane = np.array([i for i, each in enumerate(layers) for _ in each.planes])

    def ask(self, pages: Pages) -> torch.Tensor:
        return checks.ask_picks(self._strategy, self._layers, pages, self._last_picks)

    def work(self, plan: GroupPlan, pages: PlannedPages) -> Iterator[Work]:
        picks = self.ask(pages.for_strategy()).numpy()
        yield BankTransfer(self._banks, pages.rows, picks[self._layer_of_plane])


class RawSource(Source):
    """Pages that an engine wrote, from a plugin's own buffers."""

    def __init__(
        self, strategy: RawStrategy, buffers: Buffers, layers: Sequence[CacheLayer]
    ) -> None:
        self._strategy = strategy
        self._buffers = buffers
        self._layers = [target.layer for target in layers]
        self.targets = Targets([layer.view for layer in layers])

    def work(self, plan: GroupPlan, pages: PlannedPages) -> Iterator[Work]:
        asked, sizes = pages.for_strategy(), torch.from_numpy(self._buffers.sizes)
        which, offsets = checks.ask_locations(self._strategy, self._layers, asked, sizes)
        located = np.atleast_2d(which.numpy()), offsets.numpy()
        yield Transfer(self.targets, pages.rows, self._buffers, *located)


class ValuesSource(Source):
    """Values that a strategy makes inside the step."""

    def __init__(self, strategy: Strategy, target: CacheLayer) -> None:
        self._strategy = strategy
        self._target = target
        self.targets = Targets(target.planes())

    def work(self, plan: GroupPlan, pages: PlannedPages) -> Iterator[Work]:
        layer, asked = self._target.layer, pages.for_strategy()
        step = max(1, VALUES_PER_CALL // layer.numel)
        for first in range(0, len(asked), step):
            some = slice(first, first + step)
            values = checks.ask_values(self._strategy, layer, asked[some])
            planes = encode_bank(values, self._target.page_format, HOST)
            offsets = self.targets.page_bytes * np.arange(len(values))
            buffers = Buffers([plane.buffer for plane in planes])
            which = np.arange(len(planes))[:, None]
            yield Transfer(self.targets, pages.rows[some], buffers, which, offsets)


def build_sources(
    strategy: Strategy, groups: Sequence[ResolvedGroup]
) -> dict[int, Sequence[Source]]:
    """Each group's sources, after a dry run that finds what it can before a byte is written."""
    if isinstance(strategy, RawStrategy):
        buffers = Buffers(checks.ask_buffers(strategy))
        return {each.group.index: [RawSource(strategy, buffers, each.layers)] for each in groups}

    positions = torch.tensor([0, 1, 4097])
    trial = Pages(block_ids=positions + 1, positions=positions, keys=positions * 7919)
    banks = BankCache(strategy) if isinstance(strategy, BankStrategy) else None
    problems = banks.problems if banks else []
    by_group: dict[int, Sequence[Source]] = {}
    for resolved in groups:
        sources: list[Source] = []
        pages = trial if resolved.group.is_positional else trial[:1]
        if opaque := [layer for layer in resolved.layers if layer.is_opaque]:
            sources.append(_zeros_for(opaque))
        encodable = [layer for layer in resolved.layers if not layer.is_opaque]
        if banks:
            sources += _bank_sources(banks, encodable, pages)
        else:
            for layer in encodable:
                problems += problems_with(checks.ask_values(strategy, layer.layer, pages), layer)
                sources.append(ValuesSource(strategy, layer))
        by_group[resolved.group.index] = sources
    for problem in dict.fromkeys(problems):
        logger.warning("%s.", problem)
    return by_group


def _zeros_for(layers: Sequence[CacheLayer]) -> Source:
    """For formats in which arbitrary values are not safe."""
    targets = Targets([layer.view for layer in layers])
    size = int(targets.page_bytes.max())
    zeros = Bank(torch.zeros(size, dtype=torch.uint8, device=targets.device), step=size)
    return SeededSource(Banks(targets, [zeros] * len(layers)))


def _bank_sources(banks: BankCache, layers: Sequence[CacheLayer], trial: Pages) -> list[Source]:
    by_seed: dict[int | None, list[EncodedLayer]] = defaultdict(list)
    for encoded in map(banks.encode, layers):
        by_seed[encoded.seeded.seed if encoded.seeded else None].append(encoded)
    sources: list[Source] = []
    for seed, alike in by_seed.items():
        if seed is None:
            sources.append(picked := PickedSource(banks.strategy, alike))
            picked.ask(trial)
        else:
            sources.append(SeededSource(_banks_of(alike), seed))
    return sources


def _banks_of(layers: Sequence[EncodedLayer]) -> Banks:
    banks = []
    for target, planes, _, seeded in layers:
        factor, mask = (seed_factor(target.layer), seeded.count - 1) if seeded else (0, 0)
        banks += [Bank(plane.buffer, plane.step, plane.granule, factor, mask) for plane in planes]
    return Banks(Targets([view for each in layers for view in each.target.planes()]), banks)
