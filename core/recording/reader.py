"""Opens a recording, and refuses it with the cause if it is not whole."""

import hashlib
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.manifest import Manifest, RecordedPrompt, read_manifest
from kvfill.core.recording.mapping import map_file
from kvfill.core.recording.page_file import TOKENS, prompt_id, tensors_for
from kvfill.core.recording.safetensors import ITEM_BYTES, StoredTensor, read_header

MAX_READERS, FILES_AT_ONCE = 8, 64


class MappedPages(NamedTuple):
    data: torch.Tensor
    tensors: dict[str, StoredTensor]

    def pages(self, layer: str) -> torch.Tensor:
        tensor = self.tensors[layer]
        return self.data[tensor.start : tensor.stop].view(tensor.shape)


class RecordingReader:
    def __init__(self, folder: Path, manifest: Manifest | None = None) -> None:
        self.manifest = manifest or read_manifest(folder)
        self.folder = folder.resolve()
        # The Hugging Face cache keeps a repository's files in `blobs`, and links to them.
        snapshots = (above for above in self.folder.parents if above.name == "snapshots")
        self._hub_blobs = [(above.parent / "blobs").resolve() for above in snapshots]

    def tokens(self, prompt: RecordedPrompt) -> bytes:
        """The prompt, as little-endian 32-bit integers."""
        with self.whole_file(prompt, 0) as path, path.open("rb") as file:
            file.seek(self._tensors(path, prompt, 0)[TOKENS].start)
            tokens = file.read(prompt.tokens * ITEM_BYTES["I32"])
        if prompt_id(tokens) != prompt.id:
            raise RecordingError(f"{path} fails its checksum: its prompt has been damaged")
        return tokens

    def open(self, prompt: RecordedPrompt, rank: int, verify: bool) -> MappedPages:
        with self.whole_file(prompt, rank) as path:
            data = map_file(path)
            # Hashing through the mapping also spares the first replay its page faults.
            if (
                verify
                and hashlib.sha256(data.numpy().data).hexdigest() != prompt.files[rank].sha256
            ):
                raise RecordingError(f"{path} fails its checksum: its bytes have been damaged")
            return MappedPages(data, self._tensors(path, prompt, rank))

    def open_each(self, rank: int, verify: bool) -> Iterator[MappedPages]:
        """Each prompt's file of this rank, with a few being verified at a time."""
        prompts, readers = self.manifest.prompts, min(MAX_READERS, len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(readers) as pool:
            for first in range(0, len(prompts), FILES_AT_ONCE):
                some = prompts[first : first + FILES_AT_ONCE]
                yield from pool.map(lambda prompt: self.open(prompt, rank, verify), some)

    def open_rank(self, rank: int, verify: bool) -> list[MappedPages]:
        return list(self.open_each(rank, verify))

    @contextmanager
    def whole_file(self, prompt: RecordedPrompt, rank: int) -> Iterator[Path]:
        """The file's path, if it is in the folder and has the size that the manifest says."""
        file = prompt.files[rank]
        path = self.folder / file.path
        try:
            target = Path(os.path.realpath(path))
            if not target.is_relative_to(self.folder) and target.parent not in self._hub_blobs:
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
            size = math.prod(shape) * ITEM_BYTES[dtype]
            found = tensors.get(name)
            if not (
                found
                and (found.dtype, found.shape, found.stop - found.start) == (dtype, shape, size)
                and 0 < found.start < found.stop <= prompt.files[rank].bytes
            ):
                raise RecordingError(f"{path} is damaged: {name!r} is not as the manifest says")
        return tensors
