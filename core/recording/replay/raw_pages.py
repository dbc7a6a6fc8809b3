"""A worker's side of a recording: finds one rank's pages in the mapped files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kvfill.core.cache.page_format import PageFormat
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.replay.stitching import Ints, Stitching
from kvfill.core.recording.replay.watch import WatchedFile
from kvfill.core.recording.suitability import check_suits
from kvfill.log import logger


class Budget(NamedTuple):
    """The most bytes of a recording that a worker keeps on its GPU, and in pinned host memory."""

    on_device: int
    pinned: int


class RawPages:
    """The files are fixed, so a worker may keep copies. It is refused if they would be wrong."""

    def __init__(
        self,
        recording: RecordingReader,
        rank: int,
        identity: Mapping[str, Any],
        layers: Mapping[str, PageFormat],
        *,
        verify: bool,
        budget: Budget,
        stitching: Stitching | None,
    ) -> None:
        self.manifest = manifest = recording.manifest
        check_suits(recording, rank, identity, layers)
        if (unchecked := manifest.unchecked(identity)) and rank == 0:
            logger.warning(
                "the recording in %s is of format 1, so these are unchecked: %s. If one differs, "
                "its KV is not exact. Record it again to have them checked.",
                recording.folder,
                "; ".join(unchecked),
            )
        self.layers, self.budget, self.stitching = manifest.ranks[rank], budget, stitching
        names, prompts = list(layers), manifest.prompts
        holders = [manifest.holder_of(rank, name) for name in names]
        self.files: list[torch.Tensor] = []
        """Each prompt's file, for one after another of the ranks that hold this rank's pages."""
        self._watched: list[WatchedFile] = []
        self._row_of = {name: row for row, name in enumerate(names)}
        # Each of these has a row for each layer.
        self._first_file = np.empty((len(names), 1), np.int64)
        self._starts = np.empty((len(names), len(prompts)), np.int64)
        self._page_bytes = np.array([[self.layers[name].page_bytes] for name in names])
        for holder in sorted(set(holders)):
            rows = [row for row, other in enumerate(holders) if other == holder]
            self._first_file[rows] = len(self.files)
            for prompt in prompts:
                with recording.whole_file(prompt, holder) as path:
                    self._watched.append(WatchedFile(path))
            starts = []
            for file in recording.open_each(holder, verify):
                self.files.append(file.data)
                starts.append([file.tensors[names[row]].start for row in rows])
            self._starts[rows] = np.array(starts).T
        self._kv_tokens = np.array([prompt.tokens - 1 for prompt in prompts])

    def check_unchanged(self, names: Sequence[str], prompts: Ints) -> None:
        """Raises if these layers' files of these prompts have been written to."""
        for first in set(self._first_file[self._rows(names), 0].tolist()):
            for index in np.unique(prompts).tolist():
                self._watched[first + index].check_mapping()

    def stored_pages(self, name: str, prompts: Ints, positions: Ints, tiled: bool = False) -> Ints:
        """Which of a file's pages each position gets. If tiled, the full pages repeat."""
        layer = self.layers[name]
        if not (span := layer.tokens_per_page):
            return np.zeros_like(positions)
        tokens = self._kv_tokens[prompts]
        skipped = np.maximum(tokens - layer.final_window, 0) // span if layer.final_window else 0
        # Tiling leaves out the last page unless it is full. An exact request wraps too, but only
        # in the parts of its first and last block that attention does not read.
        count = (tokens if tiled else tokens + span - 1) // span - skipped
        pages: Ints = (positions - skipped) % np.maximum(count, 1)
        return pages

    def locate(self, names: Sequence[str], prompts: Ints, pages: Ints) -> tuple[Ints, Ints]:
        """The file and the byte offset of these stored pages, with a row for each layer.

        Where all the layers are in one file, the files have only one row.
        """
        rows = self._rows(names)
        first_files, offsets = self._first_file[rows], self._page_bytes[rows] * pages
        offsets += self._starts[rows[:, None], prompts]
        in_one_file = (first_files == first_files[0]).all()
        return (first_files[:1] if in_one_file else first_files) + prompts, offsets

    def alignment(self, names: Sequence[str]) -> int:
        """A number of bytes that divides where each of these layers starts in each file."""
        return int(np.gcd.reduce(self._starts[self._rows(names)], axis=None))

    def _rows(self, names: Sequence[str]) -> Ints:
        return np.array([self._row_of[name] for name in names])
