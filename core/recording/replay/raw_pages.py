"""Finds one rank's pages in a recording's mapped files."""

from collections.abc import Sequence

import torch

from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.replay.stitching import Stitching
from kvfill.core.recording.replay.watch import WatchedFile


class RawPages(list[torch.Tensor]):
    """The buffers of a `RawStrategy` that replays. They are fixed, so a device may keep copies."""

    def __init__(
        self,
        recording: RecordingReader,
        rank: int,
        names: Sequence[str],
        verify: bool,
        bank_bytes: int = 0,
        stitching: Stitching | None = None,
    ) -> None:
        super().__init__()
        self.manifest = manifest = recording.manifest
        self.layers = manifest.ranks[rank]
        self.bank_bytes, self.stitching = bank_bytes, stitching
        holders = [manifest.holder_of(rank, name) for name in names]
        prompts = manifest.prompts
        self._files: list[WatchedFile] = []
        self._row_of = {name: row for row, name in enumerate(names)}
        # Each of these has a row for each layer.
        self._first_buffer = torch.empty(len(names), 1, dtype=torch.int64)
        self._starts = torch.empty(len(names), len(prompts), dtype=torch.int64)
        for holder in sorted(set(holders)):
            rows = [row for row, other in enumerate(holders) if other == holder]
            self._first_buffer[rows] = len(self)
            self._files += [recording.watch(prompt, holder) for prompt in prompts]
            starts = []
            for file in recording.open_each(holder, verify):
                self.append(file.data)
                starts.append([file.tensors[names[row]].start for row in rows])
            self._starts[rows] = torch.tensor(starts).T
        self._kv_tokens = torch.tensor([prompt.tokens - 1 for prompt in prompts])

    def locate(
        self,
        names: Sequence[str],
        prompt_indices: torch.Tensor,
        positions: torch.Tensor,
        tiled: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Pages of one KV group's layers. Where `tiled` is 1, the full pages repeat without end."""
        rows = torch.tensor([self._row_of[name] for name in names])
        first_buffers = self._first_buffer[rows]
        for first in first_buffers.unique().tolist():
            for index in prompt_indices.unique_consecutive().tolist():
                self._files[first + index].check_mapping()

        layer = self.layers[names[0]]  # A group's layers have the same pages.
        pages = torch.zeros_like(positions)
        if span := layer.tokens_per_page:
            tokens = self._kv_tokens[prompt_indices]
            skipped = torch.zeros_like(tokens)
            if layer.final_window:
                skipped = (tokens - layer.final_window).clamp_(min=0) // span
            # Tiling leaves out the last page unless it is full. An exact request wraps too, but
            # only in the parts of its first and last block that attention does not read.
            count = (tokens + (1 - tiled) * (span - 1)) // span - skipped
            pages = (positions - skipped) % count.clamp_(min=1)
        sizes = torch.tensor([[self.layers[name].page_bytes] for name in names])
        offsets = self._starts[rows[:, None], prompt_indices].addcmul_(sizes, pages)
        in_one_file = bool((first_buffers == first_buffers[0]).all())
        return (first_buffers[0] if in_one_file else first_buffers) + prompt_indices, offsets
