"""Fills stitched contexts: plain copies from a stream of passages, and arithmetic for the end."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from kvfill.core.cache.resolver import Group
from kvfill.core.fill.replay.passages import PassagePages
from kvfill.core.recording.replay.stitching import Stitches
from kvfill.core.writer import (
    BankTransfer,
    Buffers,
    Ints,
    Moves,
    Place,
    TokenLayout,
    Transfer,
    Work,
    Writer,
)
from kvfill.core.writer.moves import COUNT, KEY_TYPES, ROW, RUN_FIELDS, SOURCE_SLOT, TURN, WIDEST

# The host works out so many slots at once, which bounds its temporaries.
SLOTS_AT_ONCE = 1 << 15
# Of pages that torch rebuilds at once, unless one position's pages are more. Their temporaries are
# several times that, and come from the memory that vLLM keeps for the forward pass.
REPACKED_BYTES = 32 << 20


class Stitcher:
    """For those of a group's layers that have the same pages and the same rotary rule."""

    def __init__(self, group: Group, passages: PassagePages, writer: Writer) -> None:
        self._group, self._passages, self._writer = group, passages, writer
        self._targets, self._stitching = passages.targets, passages.stitching
        self._rule = passages.rule if passages.rule and passages.rule.frequencies else None
        layout = self._token_layout()
        self.layout = layout if layout and writer.prepare_moves(self._targets, layout) else None
        """None where the kernel cannot move these layers' tokens, and torch does."""
        if not self.layout:  # So that a codec's constants reach the device before any step.
            slots, _ = passages.slots_of(np.array([0]), self._stitching.lengths[:1] - 1)
            passages.repacked(slots.repeat(passages.slots), np.zeros(passages.slots, np.int64))

    def work(self, rows: Ints, positions: Ints, stitches: Stitches) -> Iterator[Work]:
        """For these pages of these contexts. What torch rebuilds is written at once instead."""
        passages = self._passages
        sources, moved = self._stream_pages(positions, stitches)
        near = ~moved & (sources < passages.pages_on_device)
        far = ~(moved | near)
        if near.any():
            yield BankTransfer(passages.stream_banks, rows[near], sources[near][None])
        end = rows[moved], positions[moved], stitches.at(moved)
        if self.layout:
            # The stream's pages on the host go with the moves, which may read them too.
            whole = np.zeros((int(far.sum()), RUN_FIELDS), np.int64)
            whole[:, COUNT] = passages.slots
            whole[:, ROW], whole[:, SOURCE_SLOT] = rows[far], sources[far] * passages.slots
            if len(runs := np.concatenate([whole, *self._runs(*end)])):
                yield self._moves(self.layout, runs)
            return
        if far.any():
            distinct, of_row = np.unique(sources[far], return_inverse=True)
            located = passages.locate(distinct)
            yield Transfer(self._targets, rows[far], passages.buffers, *located, sources=of_row)
        self._write_repacked(*end)

    def _stream_pages(self, positions: Ints, stitches: Stitches) -> tuple[Ints, NDArray[np.bool_]]:
        """The stream's page for each position, and where a copy of it will not do."""
        passages, span = self._passages, self._passages.span
        if not passages.stream_pages:
            return positions, np.ones(len(positions), bool)
        starts = positions * span
        sources = self._stitching.stream_tokens_at(stitches, starts) // span
        moved = starts + span > stitches.last_start
        if self._rule:
            # An unmoved key keeps its position in its passage, which must lie well in the past,
            moved |= passages.latest_positions[sources] >= stitches.last_start
            if self._group.kind == "window":  # and a window's layers never saw such a distance.
                reach = self._group.window_tokens or stitches.length
                moved |= starts + span > stitches.length - reach
        return sources, moved & (starts < stitches.length)

    def _slots(self, positions: Ints, stitches: Stitches) -> tuple[Ints, Ints]:
        """`[pages, slots]`: the slot that each one gets, and by how many tokens its key moves."""
        passages, size = self._passages, self._passages.tokens_per_slot
        each = Stitches(*(field[:, None] for field in stitches))
        wanted = positions[:, None] * passages.span + np.arange(0, passages.span, size)
        tokens = np.minimum(wanted, each.length - 1)
        in_last = tokens - (each.length - each.end)
        if not passages.stream_pages:
            slots, held = passages.slots_of(each.passage, in_last)
        else:
            slots, held = passages.slots_of(each.passage, in_last.clip(0))
            earlier = np.nonzero(tokens < each.last_start)
            streamed = self._stitching.stream_tokens_at(stitches.at(earlier[0]), tokens[earlier])
            slots[earlier] = streamed // size
            held[earlier] = passages.stream_positions[streamed // size]
        shifts = tokens - held
        # Nothing attends to the slots after the end, but they must be finite. One run does that.
        after = np.nonzero(wanted > tokens)
        slots[after] += after[1] - slots[after] % passages.slots
        shifts[after] = 0
        return slots, shifts

    def _runs(self, rows: Ints, positions: Ints, stitches: Stitches) -> Iterator[Ints]:
        """As the writer's, but with each source slot's own number, and a shift for a turn."""
        per_page = self._passages.slots
        for some in _pieces(len(rows), SLOTS_AT_ONCE // per_page):
            slots, shifts = self._slots(positions[some], stitches.at(some))
            opens = slots % per_page == 0
            opens[:, 0] = True
            opens[:, 1:] |= (np.diff(slots) != 1) | (np.diff(shifts) != 0)
            first = np.flatnonzero(opens)
            page, slot = np.divmod(first, per_page)
            counts = np.diff(first, append=slots.size)
            yield np.stack(
                [rows[some][page], slot, slots.flat[first], counts, shifts.flat[first]], 1
            )

    def _moves(self, layout: TokenLayout, runs: Ints) -> Moves:
        pages, runs[:, SOURCE_SLOT] = np.divmod(runs[:, SOURCE_SLOT], layout.slots)
        pages, sources = np.unique(pages, return_inverse=True)
        shifts, runs[:, TURN] = np.unique(runs[:, TURN], return_inverse=True)
        turns = np.zeros((len(shifts), 2, 0), np.float32)
        if self._rule:
            turns = self._rule.turns(torch.from_numpy(shifts)).numpy().swapaxes(0, 1)
        located = self._passages.buffers, *self._passages.locate(pages)
        return Moves(self._targets, layout, *located, sources, runs, turns)

    def _write_repacked(self, rows: Ints, positions: Ints, stitches: Stitches) -> None:
        """At once, since such pages are as large as what they fill, and cannot wait."""
        targets, first_buffer = self._targets, np.zeros((1, 1), np.int64)
        # Requests that end alike then read the same pages in the same piece.
        order = np.argsort(stitches.passage, kind="stable")
        for some in _pieces(len(rows), REPACKED_BYTES // targets.row_bytes):
            chosen = order[some]
            slots, shifts = self._slots(positions[chosen], stitches.at(chosen))
            built = self._passages.repacked(slots.ravel(), shifts.ravel())
            buffers = Buffers([built.view(-1)], [Place.DEVICE])
            offsets = np.arange(len(targets) * len(some)).reshape(len(targets), -1) * built.shape[2]
            self._writer.write([Transfer(targets, rows[chosen], buffers, first_buffer, offsets)])

    def _token_layout(self) -> TokenLayout | None:
        """For pages of whole records, whose rotary channels have no scale in the page."""
        page, rule = self._passages.page, self._rule
        if not page.has_movable_tokens or len(page.codec.record_bytes) > 1:
            return None
        heads, slots, record = page.page_shape
        transposed = page.key_channels if page.format == "keys_transposed" else 0
        found = page.codec.unscaled_at(rule.channels) if rule else None
        dtype, start = found or (page.codec.dtype if transposed else torch.uint8, 0)
        size = dtype.itemsize
        if rule and not (found and dtype in KEY_TYPES and start % size == 0):
            return None
        spans = self._targets.strides.ravel().tolist()
        return TokenLayout(
            heads,
            slots,
            record // size,
            dtype,
            first=start // size,
            pairs=len(rule.frequencies) if rule else 0,
            halves=not rule or rule.pairing == "halves",
            transposed=transposed,
            alignment=math.gcd(WIDEST, record, self._passages.alignment, *spans),
        )


def _pieces(count: int, step: int) -> Iterator[Ints]:
    step = max(1, step)
    return (np.arange(first, min(first + step, count)) for first in range(0, count, step))
