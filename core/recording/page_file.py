"""One prompt's pages on one rank: the file's layout, and writing it a few pages at a time."""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from kvfill.core.recording.manifest import PageFile, RankLayers
from kvfill.core.recording.safetensors import lay_out

FOLDER = "pages"
TOKENS = "prompt_token_ids"


def token_bytes(prompt: Sequence[int]) -> bytes:
    return np.asarray(prompt, dtype="<i4").tobytes()


def prompt_id(tokens: bytes) -> str:
    return hashlib.sha256(tokens).hexdigest()[:32]


def tensors_for(layers: RankLayers, prompt_tokens: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of each tensor in the file."""
    return {TOKENS: ("I32", (prompt_tokens,))} | {
        name: ("U8", (len(layer.stored_pages(prompt_tokens)), *layer.page_shape))
        for name, layer in layers.items()
        if layer.stored_in_rank is None
    }


def file_size(layers: RankLayers, prompt_tokens: int) -> int:
    return max(tensor.stop for tensor in lay_out(tensors_for(layers, prompt_tokens))[1].values())


class PageFileWriter:
    def __init__(self, staging: Path, rank: int, layers: RankLayers, prompt: Sequence[int]) -> None:
        tokens = token_bytes(prompt)
        header, self._tensors = lay_out(tensors_for(layers, len(prompt)))
        self._path = staging / f"{prompt_id(tokens)}.rank{rank}.safetensors"
        self._path.write_bytes(header + tokens)
        self._stored = {name: layer.stored_pages(len(prompt)) for name, layer in layers.items()}

    def write(self, layer: str, first_page: int, pages: torch.Tensor) -> None:
        """Put pages in their place, by position. Any that this file does not hold are dropped."""
        tensor, stored = self._tensors.get(layer), self._stored[layer]
        start = max(first_page, stored.start)
        wanted = pages[start - first_page : max(0, stored.stop - first_page)]
        if tensor is None or not len(wanted):
            return
        with self._path.open("r+b") as file:
            file.seek(tensor.start + (start - stored.start) * math.prod(tensor.shape[1:]))
            file.write(wanted.contiguous().cpu().numpy().data)

    def finish(self) -> PageFile:
        with self._path.open("rb") as file:
            os.fsync(file.fileno())
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        size = self._path.stat().st_size
        return PageFile(path=f"{FOLDER}/{self._path.name}", bytes=size, sha256=digest)
