"""Hashes that are the same in every process and on every machine."""

import hashlib
import struct
import zlib

import torch


def key_of(data: bytes) -> int:
    """A key that fits a non-negative int64."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little") >> 1


def key_of_long(data: bytes) -> int:
    """The same from 64 bits of checksums, since SHA-256 of a long prompt would hold up a step."""
    return key_of(struct.pack("<IIQ", zlib.crc32(data), zlib.adler32(data), len(data)))


def scramble(words: torch.Tensor) -> torch.Tensor:
    """Spread every bit of each int64 over the whole word, as SplitMix64's last step does."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = _fold(words, shift) * (factor - (1 << 64))
    return _fold(words, 31)


def _fold(words: torch.Tensor, shift: int) -> torch.Tensor:
    # Torch shifts signed numbers, so the mask removes the copies of the sign bit.
    return words ^ ((words >> shift) & ((1 << (64 - shift)) - 1))
