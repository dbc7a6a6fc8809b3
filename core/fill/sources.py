"""Turns a strategy's answers for one group's pages into transfers: a class for each path."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from kvfill.core.cache.resolver import CacheLayer, ResolvedGroup
from kvfill.core.fill.banks import Plane, encode_bank, problems_with
from kvfill.core.fill.recorded import recorded_sources
from kvfill.core.fill.resident import DeviceRoom
from kvfill.core.recording.replay.raw_pages import RawPages
from kvfill.core.writer import Buffers, Targets, Transfer, Writer
from kvfill.log import logger
from kvfill.plugins import BankStrategy, Pages, RawStrategy, Strategy, checks

# The most values that `Strategy.values` is asked for at once, unless one page has more.
VALUES_PER_CALL = 1 << 20
HOST = torch.device("cpu")


class Source(Protocol):
    """Says where the bytes of some layers' pages come from."""

    targets: Targets

    def transfers(self, rows: torch.Tensor, pages: Pages) -> Iterator[Transfer]: ...


class ZeroSource:
    """For formats in which arbitrary values are not safe."""

    def __init__(self, layers: Sequence[CacheLayer]) -> None:
        self.targets = Targets([layer.view for layer in layers])
        size = int(self.targets.page_bytes.max())
        self._zeros = Buffers([torch.zeros(size, dtype=torch.uint8, device=self.targets.device)])

    def transfers(self, rows: torch.Tensor, pages: Pages) -> Iterator[Transfer]:
        first = torch.tensor([[0]])
        offsets = first.expand(len(self.targets.views), len(rows))
        yield Transfer(self.targets, rows, self._zeros, first, offsets)


class BankCache:
    """Encodes each bank once for each format that it is used in."""

    def __init__(self, strategy: BankStrategy) -> None:
        self.strategy = strategy
        self.problems: list[str] = []
        # Holding the bank keeps its id from being reused.
        self._encoded: dict[object, tuple[torch.Tensor, list[Plane]]] = {}
        self._checked: set[object] = set()

    def planes(self, target: CacheLayer) -> tuple[list[Plane], int]:
        """The encoded bank, and the last pick that it allows."""
        bank = checks.ask_bank(self.strategy, target.layer)
        codec, device = target.page_format.codec, target.view.device
        key = (id(bank), device, codec.dtype if bank.ndim == 1 and codec.is_elementwise else codec)
        if key not in self._encoded:
            self._encoded[key] = bank, encode_bank(bank, target.page_format, device)
        if (use := (key, target.layer.kind, target.page_format.keeps_order)) not in self._checked:
            self._checked.add(use)
            self.problems += problems_with(bank, target)
        return self._encoded[key][1], checks.last_pick(bank, target.layer)


class BankSource:
    """Pages that a strategy picks from its encoded banks."""

    def __init__(self, banks: BankCache, layers: Sequence[CacheLayer]) -> None:
        self._strategy = banks.strategy
        self._layers = [target.layer for target in layers]
        encoded, last_picks = zip(*map(banks.planes, layers), strict=True)
        planes = [plane for of_layer in encoded for plane in of_layer]
        self.targets = Targets([view for layer in layers for view in layer.planes()])
        self._last_picks = torch.tensor(last_picks)
        self._layer_of_plane = torch.tensor([i for i, own in enumerate(encoded) for _ in own])
        self._buffers = Buffers([plane.buffer for plane in planes])
        self._which = torch.arange(len(planes))[:, None]
        self._granules = torch.tensor([[plane.granule] for plane in planes])
        self._steps = torch.tensor([[plane.step] for plane in planes])

    def transfers(self, rows: torch.Tensor, pages: Pages) -> Iterator[Transfer]:
        picks = checks.ask_picks(self._strategy, self._layers, pages, self._last_picks)
        offsets = picks.index_select(0, self._layer_of_plane)
        offsets.div_(self._granules, rounding_mode="trunc").mul_(self._steps)
        yield Transfer(self.targets, rows, self._buffers, self._which, offsets)


class RawSource:
    """Pages that an engine wrote, from a plugin's own buffers."""

    def __init__(
        self, strategy: RawStrategy, buffers: Buffers, layers: Sequence[CacheLayer]
    ) -> None:
        self._strategy = strategy
        self._buffers = buffers
        self._layers = [target.layer for target in layers]
        self.targets = Targets([layer.view for layer in layers])

    def transfers(self, rows: torch.Tensor, pages: Pages) -> Iterator[Transfer]:
        sizes = self._buffers.sizes
        which, offsets = checks.ask_locations(self._strategy, self._layers, pages, sizes)
        yield Transfer(self.targets, rows, self._buffers, torch.atleast_2d(which), offsets)


class ValuesSource:
    """Values that a strategy makes inside the step."""

    def __init__(self, strategy: Strategy, target: CacheLayer) -> None:
        self._strategy = strategy
        self._target = target
        self.targets = Targets(target.planes())

    def transfers(self, rows: torch.Tensor, pages: Pages) -> Iterator[Transfer]:
        layer = self._target.layer
        step = max(1, VALUES_PER_CALL // layer.numel)
        for first in range(0, len(pages), step):
            some = slice(first, first + step)
            values = checks.ask_values(self._strategy, layer, pages[some])
            planes = encode_bank(values, self._target.page_format, HOST)
            offsets = self.targets.page_bytes * torch.arange(len(values))
            buffers = Buffers([plane.buffer for plane in planes])
            which = torch.arange(len(planes))[:, None]
            yield Transfer(self.targets, rows[some], buffers, which, offsets)


def build_sources(
    strategy: Strategy, groups: Sequence[ResolvedGroup], writer: Writer, room: DeviceRoom
) -> dict[int, list[Source]]:
    """Each group's sources, after a dry run that finds what it can before a byte is written."""
    if isinstance(strategy, RawStrategy):
        tensors = checks.ask_buffers(strategy)
        if isinstance(tensors, RawPages):
            recorded = recorded_sources(strategy, tensors, groups, writer, room)
            return {index: [source] for index, source in recorded.items()}
        buffers = Buffers(tensors)
        return {
            resolved.group.index: [RawSource(strategy, buffers, resolved.layers)]
            for resolved in groups
        }

    positions = torch.tensor([0, 1, 4097])
    trial = Pages(block_ids=positions + 1, positions=positions, keys=positions * 7919)
    banks = BankCache(strategy) if isinstance(strategy, BankStrategy) else None
    problems = banks.problems if banks else []
    by_group: dict[int, list[Source]] = {}
    for resolved in groups:
        sources = by_group[resolved.group.index] = []
        pages = trial if resolved.group.is_positional else trial[:1]
        if opaque := [layer for layer in resolved.layers if layer.is_opaque]:
            sources.append(ZeroSource(opaque))
        encodable = [layer for layer in resolved.layers if not layer.is_opaque]
        if banks and encodable:
            sources.append(BankSource(banks, encodable))
            next(sources[-1].transfers(pages.block_ids, pages))
        else:
            for layer in encodable:
                problems += problems_with(checks.ask_values(strategy, layer.layer, pages), layer)
                sources.append(ValuesSource(strategy, layer))
    for problem in dict.fromkeys(problems):
        logger.warning("%s.", problem)
    return by_group
