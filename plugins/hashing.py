"""Hashes that are the same in every process and on every machine."""

import hashlib
import struct
import zlib

import numpy as np
from numpy.typing import NDArray


def key_of(data: bytes) -> int:
    """A key that fits a non-negative int64."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little") >> 1


def key_of_long(data: bytes) -> int:
    """The same from 64 bits of checksums, since SHA-256 of a long prompt would hold up a step."""
    return key_of(struct.pack("<IIQ", zlib.crc32(data), zlib.adler32(data), len(data)))


def page_words(
    keys: NDArray[np.int64], positions: NDArray[np.int64], seed: int
) -> NDArray[np.int64]:
    """A 64-bit hash of the seed, the request's key and the position, for each page."""
    return _scrambled(_scrambled(keys ^ key_of(str(seed).encode())) + positions)


def _scrambled(signed: NDArray[np.int64]) -> NDArray[np.int64]:
    """Spread every bit of each word over all of it, in place, as SplitMix64's last step does."""
    words = signed.view(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return signed
