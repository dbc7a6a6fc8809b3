"""Encodes a strategy's values into buffers from which the writer can copy pages."""

from typing import NamedTuple

import torch

from kvfill.core.cache.codec import dtype_name, largest, to_bytes
from kvfill.core.cache.resolver import CacheLayer
from kvfill.log import logger

# Values encoded at once, which bounds the temporaries.
CHUNK = 1 << 18
# A page of a flat bank starts on this many bytes, so that a GPU can use its widest loads.
ALIGNMENT = 16


class Plane(NamedTuple):
    """Pick p starts at byte `p // granule * step` of the buffer."""

    buffer: torch.Tensor
    granule: int
    step: int


def encode_bank(bank: torch.Tensor, target: CacheLayer, device: torch.device) -> list[Plane]:
    codec = target.codec
    bank = bank.detach()
    if bank.ndim == 1 and codec.is_elementwise:
        size = codec.dtype.itemsize
        if bank.dtype == codec.dtype:
            return [Plane(to_bytes(bank, codec.dtype).to(device), ALIGNMENT // size, ALIGNMENT)]
        buffer = torch.empty(len(bank) * size, dtype=torch.uint8, device=device)
        for values, part in zip(bank.split(CHUNK), buffer.split(CHUNK * size), strict=True):
            part.copy_(to_bytes(values, codec.dtype))
        return [Plane(buffer, ALIGNMENT // size, ALIGNMENT)]

    # With scales in the way, a flat bank can start a page only at a whole record.
    flat = bank.ndim == 1
    items = bank.unfold(0, codec.channels, codec.channels) if flat else bank
    records = items[0].numel() // codec.channels
    buffers = [
        torch.empty(len(items), records * size, dtype=torch.uint8, device=device)
        for size in codec.record_bytes
    ]
    step = max(1, CHUNK // items[0].numel())
    for first in range(0, len(items), step):
        values = items[first : first + step]
        if not flat:
            values = values.flatten(1) if target.layer.kind == "state" else codec.arrange(values)
        for buffer, encoded in zip(buffers, codec.encode(values), strict=True):
            buffer[first : first + step] = encoded.flatten(1)
    granule = codec.channels if flat else 1
    return [Plane(buffer.view(-1), granule, buffer.shape[1]) for buffer in buffers]


def losses(values: torch.Tensor, target: CacheLayer) -> list[str]:
    """How the cache will differ from these values by more than rounding."""
    found = []
    if values.ndim > 1 and not target.keeps_order:
        found.append(
            "this attention backend orders a page in a way of its own, so values keep their "
            "distribution but not their channel and token"
        )
    if target.codec.is_elementwise:
        dtype = target.codec.dtype
        peak = max(abs(float(extreme)) for extreme in torch.aminmax(values.detach()))
        stored = to_bytes(torch.tensor([peak], dtype=torch.float64), dtype)
        if peak and not bool(stored.any()):
            found.append(f"every value rounds to zero in {dtype_name(dtype)} (largest: {peak:g})")
        if peak > largest(dtype):
            found.append(f"values are clamped to ±{largest(dtype):g} in {dtype_name(dtype)}")
    return found


def warn_of(problems: list[str]) -> None:
    for problem in dict.fromkeys(problems):
        logger.warning("%s.", problem)
