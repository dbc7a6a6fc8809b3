"""The reference writer and the fallback: gather, then scatter, with torch's own indexing."""

from collections.abc import Sequence

import torch

from kvfill.core.writer.transfer import Transfer

SCRATCH_BYTES = 4 << 20


def write(transfers: Sequence[Transfer]) -> None:
    for transfer in transfers:
        which = transfer.which.expand_as(transfer.offsets)
        for view, buffer_ids, offsets in zip(
            transfer.targets.views, which, transfer.offsets, strict=True
        ):
            for buffer_id in buffer_ids.unique().tolist():
                chosen = buffer_ids == buffer_id
                buffer = transfer.buffers.tensors[buffer_id]
                _copy_pages(view, transfer.rows[chosen], buffer, offsets[chosen])


def _copy_pages(
    view: torch.Tensor, rows: torch.Tensor, buffer: torch.Tensor, offsets: torch.Tensor
) -> None:
    page_bytes = view[0].numel()
    # Indexing costs the same for each element, however wide it is.
    spans = (*view.stride()[:3], view.shape[3], view.storage_offset(), buffer.storage_offset())
    if not any(int(span) % 8 for span in spans) and not bool((offsets % 8).any()):
        view, offsets = view.view(torch.int64), offsets // 8
        buffer = buffer[: len(buffer) // 8 * 8].view(torch.int64)
    windows = buffer.unfold(0, view[0].numel(), 1)
    rows, offsets = rows.to(view.device), offsets.to(view.device)
    step = max(1, SCRATCH_BYTES // page_bytes)
    for some_rows, some_offsets in zip(rows.split(step), offsets.split(step), strict=True):
        view[some_rows] = windows[some_offsets].view(-1, *view.shape[1:])
