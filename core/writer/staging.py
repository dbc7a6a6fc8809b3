"""Brings pages that live on the host to a device, through a bounded staging area."""

from collections.abc import Callable, Iterator, Sequence

import torch

from kvfill.core.writer.transfer import Buffers, Targets, Transfer

Kernel = Callable[[Sequence[Transfer]], None]

SLOT_BYTES = 16 << 20


class Stager:
    """Two pinned slots and one on the device: the host fills a slot while the other is written."""

    def __init__(self, device: torch.device, gather: Kernel, slot_bytes: int) -> None:
        on_gpu = device.type == "cuda"
        self.slot_bytes = slot_bytes
        self._gather = gather
        self._landing = Buffers([torch.empty(slot_bytes, dtype=torch.uint8, device=device)])
        self._slots = [
            (
                torch.empty(slot_bytes, dtype=torch.uint8, pin_memory=on_gpu),
                torch.Event(device) if on_gpu else None,
            )
            for _ in range(2)
        ]

    def stage(self, transfer: Transfer) -> Iterator[Transfer]:
        """Yield the transfer in pieces that read from the device. Launch each before the next."""
        which = transfer.which.expand_as(transfer.offsets)
        for chosen in self._target_ranges(transfer.targets):
            targets = Targets(transfer.targets.views[chosen])
            step = self.slot_bytes // targets.row_bytes
            for first in range(0, len(transfer.rows), step):
                pages = slice(first, first + step)
                offsets = transfer.offsets[chosen, pages]
                rows = transfer.rows[pages]
                yield self._land(
                    Transfer(targets, rows, transfer.buffers, which[chosen, pages], offsets)
                )

    def _target_ranges(self, targets: Targets) -> Iterator[slice]:
        """Runs of targets whose pages for one row fit a slot."""
        first = used = 0
        for index, runs in enumerate(targets.page_runs):
            if used + runs.page_bytes > self.slot_bytes:
                yield slice(first, index)
                first, used = index, 0
            used += runs.page_bytes
        yield slice(first, None)

    def _land(self, piece: Transfer) -> Transfer:
        self._slots.reverse()
        slot, copied = self._slots[0]
        if copied is not None:
            copied.synchronize()  # Only this slot's last copy; it is what bounds the memory.
        order = torch.arange(len(piece.rows))
        sizes = piece.targets.page_bytes * len(order)
        parts = slot[: piece.num_bytes].split(sizes.flatten().tolist())
        packed = Targets([part.view(len(order), 1, 1, -1) for part in parts])
        self._gather([Transfer(packed, order, piece.buffers, piece.which, piece.offsets)])
        landing = self._landing.tensors[0]
        landing[: piece.num_bytes].copy_(slot[: piece.num_bytes], non_blocking=True)
        if copied is not None:
            copied.record()
        offsets = sizes.cumsum(0) - sizes + order * piece.targets.page_bytes
        return Transfer(piece.targets, piece.rows, self._landing, torch.tensor([[0]]), offsets)
