"""Opens a recording, and refuses it with the cause if it is not whole."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvfill.core.cache.page_format import PageFormat
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.manifest import RecordedPrompt, read_manifest
from kvfill.core.recording.mapping import map_file
from kvfill.core.recording.page_file import TOKENS, prompt_id, tensors_for
from kvfill.core.recording.safetensors import ITEM_BYTES, StoredTensor, read_header

MAX_READERS = 8


class MappedPages(NamedTuple):
    data: torch.Tensor
    tensors: dict[str, StoredTensor]

    def pages(self, layer: str) -> torch.Tensor:
        tensor = self.tensors[layer]
        return self.data[tensor.start : tensor.stop].view(tensor.shape)


class Recording:
    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        self.folder = folder.resolve()

    def check_suits(
        self, rank: int, identity: Mapping[str, Any], encodings: Mapping[str, Mapping[str, Any]]
    ) -> None:
        """Refuse an engine whose layers, as a strategy is told of them, cannot take these pages."""
        layers = {name: PageFormat.model_validate(given) for name, given in encodings.items()}
        self.manifest.check_suits(rank, identity, layers)

    def tokens(self, prompt: RecordedPrompt) -> bytes:
        """The prompt, as little-endian 32-bit integers."""
        with self._whole_file(prompt, 0) as path, path.open("rb") as file:
            file.seek(self._tensors(path, prompt, 0)[TOKENS].start)
            tokens = file.read(prompt.tokens * ITEM_BYTES["I32"])
        if prompt_id(tokens) != prompt.id:
            raise RecordingError(f"{path} fails its checksum: its prompt has been damaged")
        return tokens

    def open(self, prompt: RecordedPrompt, rank: int, verify: bool) -> MappedPages:
        with self._whole_file(prompt, rank) as path:
            data = map_file(path)
            # Hashing through the mapping also spares the first replay its page faults.
            if (
                verify
                and hashlib.sha256(data.numpy().data).hexdigest() != prompt.files[rank].sha256
            ):
                raise RecordingError(f"{path} fails its checksum: its bytes have been damaged")
            return MappedPages(data, self._tensors(path, prompt, rank))

    def open_rank(self, rank: int, verify: bool) -> list[MappedPages]:
        with ThreadPoolExecutor(min(MAX_READERS, len(os.sched_getaffinity(0)))) as pool:
            return list(pool.map(lambda each: self.open(each, rank, verify), self.manifest.prompts))

    @contextmanager
    def _whole_file(self, prompt: RecordedPrompt, rank: int) -> Iterator[Path]:
        file = prompt.files[rank]
        path = self.folder / file.path
        try:
            if not Path(os.path.realpath(path)).is_relative_to(self.folder):
                raise RecordingError(f"{path} is a link that points outside the recording's folder")
            if not path.is_file():
                raise RecordingError(f"the file of rank {rank} is missing: {path}")
            if (size := path.stat().st_size) != file.bytes:
                problem = "is cut short" if size < file.bytes else "is too long"
                raise RecordingError(f"{path} {problem}: it has {size} bytes, not {file.bytes}")
            yield path
        except OSError as error:
            raise RecordingError(f"cannot read {path}: {error.strerror}") from None

    def _tensors(self, path: Path, prompt: RecordedPrompt, rank: int) -> dict[str, StoredTensor]:
        tensors = read_header(path)
        layers = self.manifest.ranks[rank]
        for name, (dtype, shape) in tensors_for(layers, prompt.tokens).items():
            size = layers[name].bytes_for(prompt.tokens) if name != TOKENS else prompt.tokens * 4
            found = tensors.get(name)
            if not (
                found
                and (found.dtype, found.shape, found.stop - found.start) == (dtype, shape, size)
                and 0 < found.start < found.stop <= prompt.files[rank].bytes
            ):
                raise RecordingError(f"{path} is damaged: {name!r} is not as the manifest says")
        return tensors
