"""The recorded pages that stitching reads, for some layers that are alike.

They have one numbering: first the stream's pages, then each passage's. A slot's number is its
page's, times the slots in a page, plus its place there.
"""

from collections.abc import Sequence

import numpy as np
import torch

from kvfill.core.cache.resolver import CacheLayer
from kvfill.core.fill.replay.repack import repacked_pages
from kvfill.core.fill.replay.resident import StreamSize
from kvfill.core.recording.replay.raw_pages import RawPages
from kvfill.core.writer import Bank, Banks, Buffers, Ints, Targets, Transfer, Writer

# Of the stream that is built at once, at start-up, where a large page can draw on many passages.
STREAMED_BYTES = 4 << 20


def stream_size(layers: Sequence[CacheLayer], recorded: RawPages) -> StreamSize:
    stored, row_bytes = recorded.layers[layers[0].name], layers[0].page_format.page_bytes
    # A layer of which only a final window was kept has nothing but the last passage.
    tokens = recorded.stitching.stream_tokens if recorded.stitching else 0
    pages = 0 if stored.final_window else tokens // (stored.tokens_per_page or 1)
    return StreamSize(pages, row_bytes * len(layers))


class PassagePages:
    def __init__(
        self,
        layers: Sequence[CacheLayer],
        recorded: RawPages,
        files: Buffers,
        stream: Buffers,
        writer: Writer,
    ) -> None:
        assert recorded.stitching is not None
        self.targets = Targets([layer.view for layer in layers])
        self.page, self.stitching = layers[0].page_format, recorded.stitching
        self.rule = recorded.manifest.rotary_rules.get(layers[0].name)
        self._recorded, self._writer = recorded, writer
        self._names = [layer.name for layer in layers]
        self._final_window = recorded.layers[layers[0].name].final_window
        self.alignment = recorded.alignment(self._names)
        self.span = self.page.tokens_per_page or 1
        # Where tokens cannot be told apart, the whole page counts as one slot.
        self.slots = self.page.shape[0] if self.page.has_movable_tokens else 1
        self.tokens_per_slot = self.span // self.slots

        self.buffers = Buffers(files.tensors + stream.tensors, files.places + stream.places)
        # Each of the stream's two parts has one layer's pages after another's.
        self._parts = [
            part.view(len(layers), len(part) // self.targets.row_bytes, self.page.page_bytes)
            for part in stream.tensors
        ]
        self.pages_on_device = self._parts[0].shape[1]
        self.stream_pages = self.pages_on_device + self._parts[1].shape[1]
        counts = -(-self.stitching.lengths // self.span)
        self._first_pages = self.stream_pages + counts.cumsum() - counts
        self._in_stream = np.arange(1)
        if self.stream_pages:
            self._build_stream()
        if self.pages_on_device:
            banks = [Bank(layer.view(-1), self.page.page_bytes) for layer in self._parts[0]]
            self.stream_banks = Banks(self.targets, banks)

    def slots_of(self, passages: Ints, positions: Ints) -> tuple[Ints, Ints]:
        """The slot to read for each of these tokens, and the position of the key that it holds.

        What the stream has is read there, so that no token crosses the bus from two places.
        """
        within = self._recorded_slots(passages, positions)
        slots = self._first_pages[passages] * self.slots + within
        if self.stream_pages:
            in_stream = self._in_stream.take(slots, mode="clip")
            slots = np.where(in_stream >= 0, in_stream, slots)
        return slots, within * self.tokens_per_slot

    def locate(self, pages: Ints) -> tuple[Ints, Ints]:
        """The buffers and offsets of these pages, which are in ascending order."""
        near, far, own = np.split(
            pages, np.searchsorted(pages, [self.pages_on_device, self.stream_pages])
        )
        passages = np.searchsorted(self._first_pages, own, "right") - 1
        positions = own - self._first_pages[passages]
        stored = self._recorded.stored_pages(self._names[0], passages, positions)
        files, in_files = self._recorded.locate(self._names, passages, stored)
        which, offsets, layers = [], [], np.arange(len(self._names))[:, None]
        for index, in_part in enumerate([near, far - self.pages_on_device]):
            which.append(np.full((len(files), len(in_part)), len(self._recorded.files) + index))
            offsets.append((layers * self._parts[index].shape[1] + in_part) * self.page.page_bytes)
        return np.hstack([*which, files]), np.hstack([*offsets, in_files])

    def repacked(self, slots: Ints, shifts: Ints | None) -> torch.Tensor:
        """New pages `[layers, count, bytes]` on the device, which hold these slots in order."""
        pages, of_slot = np.unique(slots // self.slots, return_inverse=True)
        size = len(self._names), len(pages), self.page.page_bytes
        sources = torch.empty(size, dtype=torch.uint8, device=self.targets.device)
        scratch = Targets(sources[:, :, None, None].unbind())
        order = np.arange(len(pages))
        self._writer.write([Transfer(scratch, order, self.buffers, *self.locate(pages))])
        chosen = of_slot * self.slots + slots % self.slots
        return repacked_pages(sources, self.page, chosen, self.rule, shifts)

    def _build_stream(self) -> None:
        """Lay the passages end to end, in this cache's own pages."""
        passages, positions = (o[:: self.tokens_per_slot] for o in self.stitching.stream_origins())
        within = self._recorded_slots(passages, positions)
        within[0] = 0  # the sink
        self.stream_positions: Ints = within * self.tokens_per_slot
        self.latest_positions: Ints = self.stream_positions.reshape(-1, self.slots).max(1)
        slots = self._first_pages[passages] * self.slots + within
        # Its last item stands for every later slot.
        self._in_stream = np.full(slots.max() + 2, -1)
        distinct, first_use = np.unique(slots, return_index=True)
        self._in_stream[distinct] = first_use

        step, by_page = (
            max(1, STREAMED_BYTES // self.targets.row_bytes),
            slots.reshape(-1, self.slots),
        )
        for part, own in zip(self._parts, np.split(by_page, [self.pages_on_device]), strict=True):
            for first in range(0, len(own), step):
                some = slice(first, first + step)
                part[:, some] = self.repacked(own[some].ravel(), None)

    def _recorded_slots(self, passages: Ints, positions: Ints) -> Ints:
        """The slot for each token: the nearest that was stored, where a slot holds many."""
        size, lengths = self.tokens_per_slot, self.stitching.lengths[passages]
        if size == 1 and not self._final_window:
            return positions.copy()
        kept = (lengths - (self._final_window or lengths)).clip(0)
        last = np.maximum(lengths // size - 1, kept // size)  # A partial slot may be unwritten.
        first = np.minimum(-(-np.maximum(kept, self.stitching.sinks[passages]) // size), last)
        slots = np.minimum((positions + size // 2) // size, last)
        # A window that is longer than the passage repeats it.
        return np.where(slots < first, first + (slots - first) % (last - first + 1), slots)
