"""The safetensors header.

The library wants whole tensors in memory to write a file, and does not say where a tensor's bytes
lie. Recording streams pages into place, and replay copies them straight from a mapping.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kvfill.core.recording.errors import RecordingError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
ITEM_BYTES = {"U8": 1, "I32": 4}
ALIGNMENT = 64


class StoredTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # from the start of the file
    stop: int


def read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > min(MAX_HEADER_BYTES, path.stat().st_size - 8):
            raise RecordingError(f"{path} is damaged: it claims a header of {size} bytes")
        try:
            return {
                name: StoredTensor(
                    entry["dtype"],
                    tuple(entry["shape"]),
                    *(8 + size + int(offset) for offset in entry["data_offsets"]),
                )
                for name, entry in json.loads(file.read(size)).items()
                if name != "__metadata__"
            }
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise RecordingError(f"{path} is damaged: its header is not safetensors") from None


def lay_out(
    tensors: Mapping[str, tuple[str, tuple[int, ...]]],
) -> tuple[bytes, dict[str, StoredTensor]]:
    """The header for tensors of these dtypes and shapes, and where each one goes.

    The header is padded so that the second tensor starts on a cache line.
    """
    spans, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        spans[name] = StoredTensor(dtype, shape, start, end)
    entries = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
        for name, (dtype, shape, start, stop) in spans.items()
    }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text) + next(iter(spans.values())).stop) % ALIGNMENT)
    header = len(text).to_bytes(8, "little") + text
    return header, {
        name: span._replace(start=span.start + len(header), stop=span.stop + len(header))
        for name, span in spans.items()
    }
