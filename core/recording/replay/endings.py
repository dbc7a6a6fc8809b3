"""Finds the recorded passage that a prompt ends with, without a scan."""

from collections.abc import Iterable

import numpy as np

from kvfill.core.recording.replay.stitching import Stitching

# Unrelated texts share a few tokens too.
LEAST_SHARED_TOKENS = 8
# Odd, so that it has an inverse in 64-bit arithmetic.
BASE = 0x9E3779B97F4A7C15


class EndingIndex:
    """Holds a polynomial hash of each passage, from after its sink to each place it can end.

    The sink is left out since its first token, which opens a text, is seldom in another's middle.
    """

    def __init__(self, stitching: Stitching, passages: Iterable[tuple[bytes, bool]]) -> None:
        """Each passage's 32-bit tokens, and whether its KV is right for fewer than all."""
        longest = int(stitching.lengths.max())
        self._powers = np.cumprod(np.full(longest, BASE, np.uint64))
        inverse_powers = np.cumprod(np.full(longest, pow(BASE, -1, 1 << 64), np.uint64))
        hashes, endings = [], []
        for passage, (tokens, can_be_cut) in enumerate(passages):
            sink = stitching.sinks[passage]
            body = np.frombuffer(tokens, np.uint32)[sink:-1] + np.uint64(1)
            first = min(LEAST_SHARED_TOKENS, len(body)) - 1 if can_be_cut else len(body) - 1
            sums = np.cumsum(body * inverse_powers[: len(body)])
            hashes.append((sums * self._powers[: len(body)] * np.uint64(BASE))[first:])
            ends = np.arange(sink + first, sink + len(body)) + 1
            endings.append(np.stack([np.full_like(ends, passage), ends], 1, dtype=np.int32))
        self._hashes, kept = np.unique(np.concatenate(hashes), return_index=True)
        self._endings = np.concatenate(endings)[kept]

    def longest_ending(self, prompt: bytes) -> tuple[int, int] | None:
        """A passage and how many of its tokens. A prompt's last token is in nobody's KV."""
        backwards = np.frombuffer(prompt, np.uint32)[-2::-1][: len(self._powers)] + np.uint64(1)
        suffixes = np.cumsum(backwards * self._powers[: len(backwards)])
        at = np.searchsorted(self._hashes, suffixes).clip(max=len(self._hashes) - 1)
        found = at[self._hashes[at] == suffixes]
        if not len(found):
            return None
        passage, end = self._endings[found[-1]].tolist()
        return passage, end
