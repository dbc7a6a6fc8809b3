"""The reference for the kernels, and the fallback for pages: torch's own indexing."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from kvfill.core.writer import bus
from kvfill.core.writer.moves import Moves, TokenLayout
from kvfill.core.writer.table import Copy
from kvfill.core.writer.transfer import BankTransfer, Ints, Transfer

SCRATCH_BYTES = 4 << 20

# Some rows of a view, with the buffer and the offsets of their pages.
Pages = tuple[torch.Tensor, Ints, torch.Tensor, Ints]


def write(transfers: Sequence[Copy]) -> None:
    for each in transfers:
        for pages in _picked(each) if isinstance(each, BankTransfer) else _located(each):
            _copy_pages(*pages)


def move(moves: Moves) -> None:
    """On the host, a run at a time."""
    layout = moves.layout
    which = np.broadcast_to(moves.which, moves.offsets.shape)
    for view, buffer_ids, offsets in zip(moves.targets.views, which, moves.offsets, strict=True):
        for source, run in zip(moves.sources, moves.runs.tolist(), strict=True):
            row, target_slot, source_slot, count, turn = run
            raw = moves.buffers.tensors[buffer_ids[source]][offsets[source] :][: view[0].numel()]
            tokens = _by_token(raw.view(layout.page_shape), layout)[:, source_slot:][:, :count]
            if layout.pairs:
                _rotate(tokens.view(layout.dtype), layout, torch.from_numpy(moves.turns[turn]))
            page = _by_token(view[row], layout)
            page[:, target_slot : target_slot + count] = tokens
            view[row] = as_stored(page, layout)


def as_stored(page: torch.Tensor, layout: TokenLayout) -> torch.Tensor:
    """Bytes `[heads, slots, record]`, in the layout's own order."""
    elements = page.unflatten(2, (layout.elements, -1))
    keys, rest = elements.tensor_split([layout.transposed], dim=2)
    return torch.cat([keys.transpose(1, 2).flatten(1), rest.flatten(1)], dim=1).view(page.shape)


def _by_token(page: torch.Tensor, layout: TokenLayout) -> torch.Tensor:
    """The reverse of `as_stored`, as a copy."""
    heads, slots, size = layout.heads, layout.slots, layout.dtype.itemsize
    keys, rest = page.flatten(1).tensor_split([layout.transposed * slots * size], dim=1)
    keys = keys.reshape(heads, layout.transposed, slots, size).transpose(1, 2)
    rest = rest.reshape(heads, slots, layout.elements - layout.transposed, size)
    return torch.cat([keys, rest], dim=2).flatten(2)


def _rotate(records: torch.Tensor, layout: TokenLayout, turn: torch.Tensor) -> None:
    keys, largest = records.narrow(2, layout.first, 2 * layout.pairs), torch.finfo(layout.dtype).max
    sides = keys.chunk(2, dim=2) if layout.halves else (keys[..., 0::2], keys[..., 1::2])
    (first, second), (cos, sin) = (side.float() for side in sides), turn
    turned = first * cos - second * sin, second * cos + first * sin
    for side, values in zip(sides, turned, strict=True):
        side.copy_(values.clamp(-largest, largest))


def _picked(transfer: BankTransfer) -> Iterator[Pages]:
    words = np.broadcast_to(transfer.words, (len(transfer.targets), len(transfer.rows)))
    for view, bank, own in zip(transfer.targets.views, transfer.banks.banks, words, strict=True):
        picks = own * bank.factor >> 32 & bank.mask if bank.factor else own
        yield view, transfer.rows, bank.buffer, picks // bank.granule * bank.step


def _located(transfer: Transfer) -> Iterator[Pages]:
    transfer = transfer.row_by_row()
    which = np.broadcast_to(transfer.which, transfer.offsets.shape)
    for view, own, offsets in zip(transfer.targets.views, which, transfer.offsets, strict=True):
        for buffer_id in np.unique(own):
            chosen = own == buffer_id
            yield view, transfer.rows[chosen], transfer.buffers.tensors[buffer_id], offsets[chosen]


def _copy_pages(view: torch.Tensor, rows: Ints, buffer: torch.Tensor, offsets: Ints) -> None:
    step = max(1, SCRATCH_BYTES // view[0].numel())
    # Indexing costs the same for each element, however wide it is.
    spans = (*view.stride()[:3], view.shape[3], view.storage_offset(), buffer.storage_offset())
    if not any(int(span) % 8 for span in spans) and not (offsets % 8).any():
        view, offsets = view.view(torch.int64), offsets // 8
        buffer = buffer[: len(buffer) // 8 * 8].view(torch.int64)
    windows = buffer.unfold(0, view[0].numel(), 1)
    all_rows = bus.upload(torch.from_numpy(rows), view.device)
    all_offsets = bus.upload(torch.from_numpy(offsets), buffer.device)
    for some_rows, some_offsets in zip(all_rows.split(step), all_offsets.split(step), strict=True):
        view[some_rows] = bus.upload(windows[some_offsets], view.device).view(-1, *view.shape[1:])
