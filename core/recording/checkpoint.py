"""Tells a checkpoint by its content, from a number of reads that does not grow with its size."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kvfill.core.recording.safetensors import read_header

SAMPLE_BYTES = 4096
SAMPLED_TENSORS = 1024
# Shared among the sampled tensors. It covers every byte of a checkpoint of a few MiB.
SPREAD_SAMPLES = 16384
# Embeddings are among the largest tensors, and are sampled however many others there are.
LARGEST_TENSORS = 16
OTHER_WEIGHT_FILES = (".bin", ".pt", ".pth", ".gguf")
# Keys of a config that say how it was saved or is used, and nothing about the KV.
INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}


class Span(NamedTuple):
    label: str
    path: Path
    start: int
    stop: int


class Fingerprint(NamedTuple):
    beginnings: str  # of the tensors' first bytes, which is all that format 1 has
    throughout: str


def fingerprint(folder: Path) -> Fingerprint | None:
    """None if the folder holds no weights."""
    spans = sorted(_spans(folder))
    if not spans:
        return None
    sampled = spans[:: -(-len(spans) // SAMPLED_TENSORS)]
    beginnings = hashlib.sha256()
    for span in sampled:
        beginnings.update(span.label.encode() + _read(span, [0]))

    throughout = hashlib.sha256("\n".join(span.label for span in spans).encode())
    largest = sorted(spans, key=lambda span: span.start - span.stop)[:LARGEST_TENSORS]
    sampled = sorted({*sampled, *largest})
    for span in sampled:
        offsets = _offsets(span.stop - span.start, SPREAD_SAMPLES // len(sampled))
        throughout.update(_read(span, offsets))
    return Fingerprint(beginnings.hexdigest()[:32], throughout.hexdigest()[:32])


def read_config(folder: Path | None) -> dict[str, Any]:
    if folder is None or not (folder / "config.json").is_file():
        return {}
    # Some configs hold Infinity, which strict JSON does not allow.
    return dict(json.loads((folder / "config.json").read_bytes(), parse_constant=str))


def what_affects_kv(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as plain JSON, less the keys that cannot change the cache."""
    plain = json.loads(json.dumps(dict(config), default=str), parse_constant=str)
    rope = plain.get("rope_scaling") or plain.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "default" or not rope:
        plain.pop("max_position_embeddings", None)  # It moves keys only through rope scaling.
    return {key: value for key, value in plain.items() if key not in INCIDENTAL}


def _spans(folder: Path) -> list[Span]:
    spans = [
        Span(f"{name} {tensor.dtype} {tensor.shape}", path, tensor.start, tensor.stop)
        for path in folder.glob("*.safetensors")
        for name, tensor in read_header(path).items()
    ]
    # Other formats can be read only by unpickling, so they are taken as 64 runs of bytes.
    return spans or [
        Span(f"{path.name} {part}", path, size * part // 64, size)
        for path in folder.iterdir()
        if path.suffix in OTHER_WEIGHT_FILES
        for size, part in itertools.product([path.stat().st_size], range(64))
    ]


def _offsets(size: int, count: int) -> list[int]:
    if size <= count * SAMPLE_BYTES:
        return list(range(0, size, SAMPLE_BYTES))
    even = {size * index // count for index in range(count)}
    # Ever closer toward the end, since that is where added embeddings are.
    toward_the_end = {size - (SAMPLE_BYTES << power) for power in range(size.bit_length())}
    return sorted(offset for offset in even | toward_the_end if offset >= 0)


def _read(span: Span, offsets: list[int]) -> bytes:
    samples = []
    with span.path.open("rb", buffering=0) as file:
        for offset in offsets:
            file.seek(span.start + offset)
            samples.append(file.read(min(SAMPLE_BYTES, span.stop - span.start - offset)))
    return b"".join(samples)
