"""Builds pages out of other pages' tokens with torch, in any format that has a codec."""

import numpy as np
import torch

from kvfill.core.cache.page_format import PageFormat
from kvfill.core.recording.rotary import RotaryRule
from kvfill.core.writer import Ints
from kvfill.core.writer.bus import upload


def repacked_pages(
    sources: torch.Tensor,
    page: PageFormat,
    slots: Ints,
    rule: RotaryRule | None,
    shifts: Ints | None,
) -> torch.Tensor:
    """Raw pages `[layers, count, bytes]` that hold these of the sources' slots, one after another.

    `sources` has the same form. Each slot's keys move by its shift, in tokens.
    """
    layers, device = len(sources), sources.device
    chosen = upload(torch.from_numpy(slots), device)
    if not page.has_movable_tokens:  # The whole page counts as one slot.
        return sources.index_select(1, chosen)
    codec = page.codec
    records = codec.unswizzle(page.records(sources.view(-1, *page.page_shape)))
    # [heads, layers, slots, bytes]
    records = [plane.unflatten(1, (layers, -1)).index_select(2, chosen) for plane in records]
    if rule and rule.frequencies and shifts is not None:
        distinct, of_slot = map(torch.from_numpy, np.unique(shifts, return_inverse=True))
        turns = upload(rule.turns(distinct), device).index_select(1, upload(of_slot, device))
        with codec.editing(records, rule.channels) as keys:
            rule.rotate_(keys, turns)
    records = codec.swizzle([plane.flatten(1, 2) for plane in records])
    return page.pages_of(records).reshape(layers, -1, page.page_bytes)
