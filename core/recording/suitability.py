"""Refuses an engine that a recording does not suit, and says what would mend that."""

import shlex
from collections.abc import Mapping
from typing import Any

from kvfill.core.cache.page_format import PageFormat
from kvfill.core.recording.convert import Conversion
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.reader import RecordingReader

TP = "tensor_parallel_size"


def check_suits(
    recording: RecordingReader,
    rank: int,
    identity: Mapping[str, Any],
    layers: Mapping[str, PageFormat],
) -> None:
    try:
        recording.manifest.check_suits(rank, identity, layers)
    except RecordingError as error:
        sizes = {name: layer.kernel_block_size for name, layer in layers.items()}
        raise RecordingError(f"{error}{advice(recording, identity, sizes)}") from None


def advice(
    recording: RecordingReader,
    identity: Mapping[str, Any],
    kernel_block_sizes: Mapping[str, int | None],
) -> str:
    """A sentence to follow the differences, or nothing."""
    manifest = recording.manifest
    if others := manifest.identity_differences({k: v for k, v in identity.items() if k != TP}):
        if not others[0].startswith("long_rope "):
            return ""
        side = "above" if manifest.valid_for["long_rope"] else "of at most"
        return f". Give a --max-model-len {side} the model's original_max_position_embeddings"
    recorded = {name: layer for rank in manifest.ranks for name, layer in rank.items()}
    other_sizes = [
        size
        for name, size in kernel_block_sizes.items()
        if name in recorded and size != recorded[name].kernel_block_size
    ]
    wanted = {
        "--tensor-parallel-size": identity.get(TP) != manifest.tensor_parallel_size
        and identity.get(TP),
        "--kernel-block-size": other_sizes and other_sizes[0],
    }
    flags = " ".join(f"{flag} {value}" for flag, value in wanted.items() if value)
    if not flags:
        return ""
    try:
        Conversion(recording, *(value or None for value in wanted.values()))
    except RecordingError as error:
        return f". Record it again: kvfill {error}"
    folder = str(recording.folder)
    command = shlex.join(["kvfill", "convert", folder, "--out", f"{folder}-converted"])
    return f". To convert it: {command} {flags}"
