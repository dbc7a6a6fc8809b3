"""Brings pages in pageable memory within a GPU's reach, through a bounded staging area."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from kvfill.core.writer import bus
from kvfill.core.writer.moves import Moves
from kvfill.core.writer.transfer import Buffers, Ints, Place, Targets, Transfer, columns_of

Located = Transfer | Moves
Gather = Callable[[Sequence[Transfer]], None]

# Large enough that the host's work for each launch is small beside the slot's time on the bus.
SLOT_BYTES = 64 << 20
PAGE_ALIGNMENT = 64
# One thread gathers at a tenth of the bus's speed.
MOST_THREADS = 8
FIRST_BUFFER = np.zeros((1, 1), np.int64)


def staged_row_bytes(targets: Targets) -> int:
    return int(_padded(targets.page_bytes).sum())


class Slot:
    """Pinned memory for some source pages, each with every target's bytes side by side."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.buffers = Buffers([bus.host_bytes(size, device)], [Place.PINNED])
        self.was_read = torch.Event(device) if device.type == "cuda" else None
        self._divided: dict[bytes, tuple[Targets, Ints]] = {}

    def divided_for(self, targets: Targets) -> tuple[Targets, Ints]:
        """The slot as targets to gather into, and where each one's first page starts."""
        key = targets.page_bytes.tobytes()
        if key not in self._divided:
            padded, row_bytes = _padded(targets.page_bytes), staged_row_bytes(targets)
            starts, memory = padded.cumsum(0) - padded, self.buffers.tensors[0]
            rows = memory[: len(memory) // row_bytes * row_bytes].view(-1, 1, 1, row_bytes)
            spans = np.hstack([starts, targets.page_bytes]).tolist()
            self._divided[key] = Targets([rows.narrow(3, *span) for span in spans]), starts
        return self._divided[key]


class Stager:
    """Two slots: the host's threads gather into one while the device reads the other in place."""

    def __init__(self, device: torch.device, gather: Gather, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        self._device, self._gather = device, gather
        self._slots = [Slot(slot_bytes, device) for _ in range(2)]

    def stage(self, work: Located) -> Iterator[Located]:
        """Yield the work in pieces that read from a slot. Launch each before asking for more."""
        row_bytes, num_pages = staged_row_bytes(work.targets), work.offsets.shape[1]
        step = self.slot_bytes // row_bytes
        for first in range(0, num_pages, step):
            pages = np.arange(first, min(first + step, num_pages))
            self._slots.reverse()
            slot = self._slots[0]
            if slot.was_read is not None:
                slot.was_read.synchronize()  # Only this slot's last reader; it bounds the memory.
            packed, starts = slot.divided_for(work.targets)
            order, located = pages - first, (columns_of(work.which, pages), work.offsets[:, pages])
            self._gather([Transfer(packed, order, work.buffers, *located)])
            yield work.with_pages(pages, slot.buffers, FIRST_BUFFER, starts + order * row_bytes)
            if slot.was_read is not None:
                slot.was_read.record(torch.accelerator.current_stream(self._device))


def by_reach(work: Located) -> tuple[Located | None, Located | None]:
    """The part whose pages a GPU reads in place, and the part that must be staged."""
    pageable = work.buffers.is_pageable[work.which]
    if not pageable.any():
        return work, None
    if pageable.all():
        return None, work
    if (pageable != pageable[:1]).any():
        raise ValueError("a source page must be pageable for every target or for none")
    in_place, staged = (
        work.with_pages(pages, work.buffers, work.which[:, pages], work.offsets[:, pages])
        for pages in (np.flatnonzero(~pageable[0]), np.flatnonzero(pageable[0]))
    )
    return in_place, staged


def _padded(sizes: Ints) -> Ints:
    return -(-sizes // PAGE_ALIGNMENT) * PAGE_ALIGNMENT
