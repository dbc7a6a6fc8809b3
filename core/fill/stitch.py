"""Fills stitched contexts: plain copies from a stream of passages, and arithmetic for the end."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from kvfill.core.cache.resolver import CacheLayer, Group
from kvfill.core.fill.moving import moved_pages
from kvfill.core.fill.resident import RecordedFiles
from kvfill.core.recording.replay.raw_pages import RawPages
from kvfill.core.recording.replay.stitching import Ints, Stitches, Stitching
from kvfill.core.writer import Buffers, Targets, Transfer, Writer
from kvfill.plugins import Pages

# Of pages that are moved at once, unless one position's pages are more. Their temporaries are
# several times that, and come from the memory that vLLM keeps for the forward pass.
MOVED_BYTES = 32 << 20
# At start-up, where a large page can draw on many passages.
STREAMED_BYTES = 4 << 20
NOWHERE = np.zeros(0, np.int64)


class Stitcher:
    """For those of a group's layers that have the same pages and the same rotary rule."""

    def __init__(
        self,
        group: Group,
        layers: Sequence[CacheLayer],
        recorded: RawPages,
        stitching: Stitching,
        writer: Writer,
    ) -> None:
        self.targets = Targets([layer.view for layer in layers])
        self._group, self._recorded, self._stitching = group, recorded, stitching
        self._writer = writer
        self._names = [layer.name for layer in layers]
        self._page = layers[0].page_format
        self._stored = recorded.layers[self._names[0]]
        self._rule = recorded.manifest.rotary_rules.get(self._names[0])
        self._span = self._page.tokens_per_page or 1
        self._slots = self._page.shape[0] if self._page.has_movable_tokens else 1
        self._tokens_per_slot = self._span // self._slots
        # A layer of which only a final window was kept has nothing but the last passage.
        self._stream_pages = (
            0 if self._stored.final_window else stitching.stream_tokens // self._span
        )
        self.stream_bytes = self._stream_pages * self.targets.row_bytes

    def start(self, files: RecordedFiles, stream_device: torch.device) -> None:
        """Lay the passages end to end, in this cache's own pages."""
        self._files = files
        if not self._stream_pages:
            return
        passages, positions = (
            o[:: self._tokens_per_slot] for o in self._stitching.stream_origins()
        )
        slots = self._recorded_slots(passages, positions)
        slots[0] = 0  # the sink
        self._stream_positions = slots * self._tokens_per_slot
        self._latest_positions = self._stream_positions.reshape(-1, self._slots).max(1)
        size = len(self._names), self._stream_pages, self._page.page_bytes
        stream = torch.empty(size, dtype=torch.uint8, device=stream_device)
        for pages in self._pieces(self._stream_pages, STREAMED_BYTES):
            some = slice(pages.start * self._slots, pages.stop * self._slots)
            sources, chosen = self._gather(NOWHERE, passages[some], slots[some])
            stream[:, pages] = moved_pages(sources, self._page, chosen, None, NOWHERE)
        self._stream = Buffers([stream.view(-1)])

    def write(self, rows: torch.Tensor, pages: Pages) -> None:
        """At once, since moved pages are as large as what they fill, and cannot wait."""
        if self._stream_pages:
            # First, so that a device is busy with it while the host works out the moves.
            moved = self._copy_from_stream(rows, pages)
            rows, pages = rows[moved], pages[moved]
        for some in self._pieces(len(pages), MOVED_BYTES):
            built, order = Buffers([self._moved(pages[some]).view(-1)]), np.arange(len(rows[some]))
            self._writer.write([self._in_order(self.targets, rows[some], built, order)])

    def _copy_from_stream(self, rows: torch.Tensor, pages: Pages) -> torch.Tensor:
        """Writes the pages that need no arithmetic, and returns where the others are."""
        stitches, starts = self._stitches(pages), pages.positions.numpy() * self._span
        sources = self._stitching.stream_tokens_at(stitches, starts) // self._span
        moved = starts + self._span > stitches.last_start
        if self._rule and self._rule.frequencies:
            # An unmoved key keeps its position in its passage, which must lie well in the past,
            moved |= self._latest_positions[sources] >= stitches.last_start
            if self._group.kind == "window":  # and a window's layers never saw such a distance.
                reach = self._group.window_tokens or stitches.length
                moved |= starts + self._span > stitches.length - reach
        moved &= starts < stitches.length
        if not moved.all():
            copied = rows[torch.from_numpy(~moved)], self._stream, sources[~moved]
            self._writer.write([self._in_order(self.targets, *copied)])
        return torch.from_numpy(np.flatnonzero(moved))

    def _moved(self, pages: Pages) -> torch.Tensor:
        stitches = self._stitches(pages).at(np.arange(len(pages)).repeat(self._slots))
        in_page = np.arange(0, self._span, self._tokens_per_slot)
        tokens = (pages.positions.numpy()[:, None] * self._span + in_page).ravel()
        tokens = np.minimum(tokens, stitches.length - 1)  # Nothing reads the slots after the end.
        is_last = (tokens >= stitches.last_start) | (not self._stream_pages)
        last = stitches.at(is_last)
        slots = self._recorded_slots(last.passage, tokens[is_last] - last.length + last.end)
        streamed = self._stitching.stream_tokens_at(stitches.at(~is_last), tokens[~is_last])
        streamed //= self._tokens_per_slot
        sources, gathered = self._gather(streamed, last.passage, slots)

        chosen, positions = np.empty_like(tokens), np.empty_like(tokens)
        chosen[~is_last], chosen[is_last] = np.split(gathered, [len(streamed)])
        positions[is_last] = slots * self._tokens_per_slot
        if len(streamed):
            positions[~is_last] = self._stream_positions[streamed]
        return moved_pages(sources, self._page, chosen, self._rule, tokens - positions)

    def _stitches(self, pages: Pages) -> Stitches:
        keys, of_page = pages.keys.unique_consecutive(return_inverse=True)
        return self._stitching.stitches(keys.numpy()).at(of_page.numpy())

    def _recorded_slots(self, passages: Ints, positions: Ints) -> Ints:
        """The slot for each token: the nearest that was stored, where a slot holds many."""
        size, lengths = self._tokens_per_slot, self._stitching.lengths[passages]
        if size == 1 and not self._stored.final_window:
            return positions.copy()
        kept = (lengths - (self._stored.final_window or lengths)).clip(0)
        last = np.maximum(lengths // size - 1, kept // size)  # A partial slot may be unwritten.
        first = np.minimum(-(-np.maximum(kept, self._stitching.sinks[passages]) // size), last)
        slots = np.minimum((positions + size // 2) // size, last)
        # A window that is longer than the passage repeats it.
        return np.where(slots < first, first + (slots - first) % (last - first + 1), slots)

    def _gather(self, streamed: Ints, passages: Ints, slots: Ints) -> tuple[torch.Tensor, Ints]:
        """The pages with these slots of the stream and of passages, and where each slot lies."""
        stream_pages, of_streamed = np.unique(streamed // self._slots, return_inverse=True)
        own, of_own = np.unique(passages << 32 | slots // self._slots, return_inverse=True)
        size = len(self._names), len(stream_pages) + len(own), self._page.page_bytes
        sources = torch.empty(size, dtype=torch.uint8, device=self.targets.device)
        scratch = Targets(sources[:, :, None, None].unbind())
        stream_rows, own_rows = torch.arange(size[1]).split([len(stream_pages), len(own)])
        transfers = []
        if len(stream_pages):
            transfers.append(self._in_order(scratch, stream_rows, self._stream, stream_pages))
        if len(own):
            prompts, positions = map(torch.from_numpy, np.divmod(own, 1 << 32))
            located = self._recorded.locate(self._names, prompts, positions, torch.tensor(0))
            transfers += self._files.transfers(scratch, own_rows, *located)
        self._writer.write(transfers)
        pages = np.concatenate([of_streamed, of_own + len(stream_pages)])
        return sources, pages * self._slots + np.concatenate([streamed, slots]) % self._slots

    def _in_order(
        self, targets: Targets, rows: torch.Tensor, buffers: Buffers, pages: Ints
    ) -> Transfer:
        """From a buffer that has each layer's pages, one layer after another."""
        layer_starts = torch.arange(len(self._names))[:, None] * (buffers.sizes // len(self._names))
        offsets = layer_starts + torch.from_numpy(pages * self._page.page_bytes)
        return Transfer(targets, rows, buffers, torch.tensor([[0]]), offsets)

    def _pieces(self, pages: int, most_bytes: int) -> Iterator[slice]:
        step = max(1, most_bytes // self.targets.row_bytes)
        return (slice(first, min(first + step, pages)) for first in range(0, pages, step))
