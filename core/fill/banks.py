"""Encodes a strategy's values into buffers from which the writer can copy pages."""

from typing import NamedTuple

import torch

from kvfill.core.cache.numbers import dtype_name, to_bytes
from kvfill.core.cache.page_format import PageFormat
from kvfill.core.cache.resolver import CacheLayer

# Values encoded at once, which bounds the temporaries.
CHUNK = 1 << 18
# A page of a flat bank starts on this many bytes, so that a GPU can use its widest loads.
ALIGNMENT = 16
TIED_SCORES = (
    "every key of the sparse indexer is the same, so all top-k scores tie and attention reads "
    "other tokens than after a real prefill. Use strategy 'random', or 'replay' for real keys"
)


class Plane(NamedTuple):
    """Pick p starts at byte `p // granule * step` of the buffer."""

    buffer: torch.Tensor
    granule: int
    step: int


def encode_bank(bank: torch.Tensor, page_format: PageFormat, device: torch.device) -> list[Plane]:
    codec = page_format.codec
    bank = bank.detach()
    if bank.ndim == 1 and codec.is_elementwise:
        size = codec.dtype.itemsize
        if bank.dtype == codec.dtype:
            return [Plane(to_bytes(bank, codec.dtype).to(device), ALIGNMENT // size, ALIGNMENT)]
        buffer = torch.empty(len(bank) * size, dtype=torch.uint8, device=device)
        for values, part in zip(bank.split(CHUNK), buffer.split(CHUNK * size), strict=True):
            part.copy_(to_bytes(values, codec.dtype))
        return [Plane(buffer, ALIGNMENT // size, ALIGNMENT)]

    items, granule = bank, 1
    if bank.ndim == 1:  # With scales in the way, a page can start only at a whole tile of records.
        granule = codec.tokens_per_tile * codec.channels
        items = bank.unfold(0, granule, granule).unflatten(1, (-1, codec.channels))
    records = items[0].numel() // codec.channels
    buffers = [
        torch.empty(len(items), records * size, dtype=torch.uint8, device=device)
        for size in codec.record_bytes
    ]
    encode = codec.encode if bank.ndim == 1 else page_format.encode
    step = max(1, CHUNK // items[0].numel())
    for first in range(0, len(items), step):
        for buffer, encoded in zip(buffers, encode(items[first : first + step]), strict=True):
            buffer[first : first + step] = encoded.flatten(1)
    return [Plane(buffer.view(-1), granule, buffer.shape[1]) for buffer in buffers]


def problems_with(values: torch.Tensor, target: CacheLayer) -> list[str]:
    """How the cache will differ from these values by more than rounding, or will mislead."""
    found = []
    if values.ndim > 1 and not target.page_format.keeps_order:
        found.append(
            "this attention backend orders a page in a way of its own, so values keep their "
            "distribution but not their channel and token"
        )
    codec = target.page_format.codec
    lowest, highest = map(float, torch.aminmax(values.detach()))
    peak, stored_as = max(abs(lowest), abs(highest)), dtype_name(codec.dtype)
    tile = torch.full((codec.tokens_per_tile, codec.channels), peak, dtype=torch.float64)
    if peak and not bool(codec.decode(codec.encode(tile)).any()):
        found.append(f"every value rounds to zero in {stored_as} (largest: {peak:g})")
    if peak > codec.largest:
        found.append(f"values are clamped to ±{codec.largest:g} in {stored_as}")
    if target.layer.kind == "indexer" and lowest == highest:
        found.append(TIED_SCORES)
    return found
