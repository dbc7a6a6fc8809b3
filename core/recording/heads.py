"""A layer as the model has it: its heads from every rank, as each token's records."""

from collections.abc import Iterator, Mapping

import torch

from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.reader import MappedPages, RecordingReader


class WholeLayer:
    """One layer of one pipeline stage."""

    def __init__(self, recording: RecordingReader, first_rank: int, name: str) -> None:
        manifest = recording.manifest
        self.name, self.stored = name, manifest.ranks[first_rank][name]
        ranks = range(first_rank, first_rank + manifest.tensor_parallel_size)
        if absent := [rank for rank in ranks if name not in manifest.ranks[rank]]:
            raise RecordingError(f"{name} is not on rank {absent[0]} of its pipeline stage")
        # The ranks that hold different heads, in order.
        self.ranks = list(dict.fromkeys(manifest.holder_of(rank, name) for rank in ranks))
        if len(self.ranks) > 1 and manifest.prompts:
            # With more ranks than heads, vLLM repeats a head on neighbours and does not say so.
            pages = [recording.open(manifest.prompts[0], r, False).pages(name) for r in self.ranks]
            repeats = [False, *map(torch.equal, pages, pages[1:])]
            self.ranks = [r for r, repeat in zip(self.ranks, repeats, strict=True) if not repeat]

    @property
    def heads(self) -> int:
        return self.stored.shape[1] * len(self.ranks)

    def require_known_order(self) -> None:
        if self.stored.kind == "state":
            raise RecordingError(f"{self.name} is a recurrent state, whose shards cannot be joined")
        if not self.stored.has_known_order:
            how = "packed" if self.stored.format == "opaque" else "ordered"
            backend = self.stored.cpu_isa or self.stored.backend
            raise RecordingError(
                f"the pages of {self.name} are {how} in a way that only its backend ({backend}) "
                "knows"
            )

    def records(self, files: Mapping[int, MappedPages], pages: slice) -> list[torch.Tensor]:
        """Each plane of these stored pages, as bytes `[heads, slots, bytes]`."""
        by_rank = [self.stored.records(files[rank].pages(self.name)[pages]) for rank in self.ranks]
        return [torch.cat(plane) for plane in zip(*by_rank, strict=True)]


def whole_layers(recording: RecordingReader) -> Iterator[tuple[int, WholeLayer]]:
    """Each layer, with its pipeline stage."""
    manifest = recording.manifest
    for size in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if manifest.valid_for.get(size, 1) != 1:
            raise RecordingError(f"its {size} spreads each prompt's tokens over the ranks")
    for stage, rank in enumerate(range(0, len(manifest.ranks), manifest.tensor_parallel_size)):
        for name in manifest.ranks[rank]:
            yield stage, WholeLayer(recording, rank, name)
