"""Finds the longest recorded prefix of a request, without a scan."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

TOKEN_BYTES = 4


class Prefix(NamedTuple):
    """A request's first `tokens` have the KV of this recorded prompt."""

    prompt_index: int
    tokens: int


class PromptIndex:
    """Prompts are 32-bit tokens as bytes. A prompt's last token is in nobody's KV.

    Each comes with whether its KV is right for fewer tokens than all.
    """

    def __init__(self, prompts: Iterable[tuple[bytes, bool]], least_shared_tokens: int) -> None:
        self._least_shared_tokens = least_shared_tokens
        self._index_of: dict[bytes, int] = {}
        cuttable = []
        for index, (prompt, can_be_cut) in enumerate(prompts):
            self._index_of[recorded := prompt[:-TOKEN_BYTES]] = index
            if can_be_cut:
                cuttable.append(recorded)
        self._cuttable, self._whole = sorted(cuttable), sorted(self._index_of)
        # For each, the longest other one that it starts with.
        self._parent: dict[bytes, bytes | None] = {}
        previous = None
        for recorded in self._whole:
            self._parent[recorded] = self._ancestor_within(previous, recorded)
            previous = recorded

    def longest_prefix(self, prompt: bytes) -> Prefix | None:
        wanted = prompt[:-TOKEN_BYTES]
        found = []
        at = bisect_right(self._whole, wanted)
        if whole := self._ancestor_within(self._whole[at - 1] if at else None, wanted):
            found.append(Prefix(self._index_of[whole], len(whole) // TOKEN_BYTES))
        # Whatever shares the most with `wanted` sorts next to it.
        at = bisect_right(self._cuttable, wanted)
        for neighbour in self._cuttable[max(0, at - 1) : at + 1]:
            shared = _shared_tokens(neighbour, wanted)
            # Unrelated prompts share a few tokens too, such as the one that opens every text.
            if shared >= min(self._least_shared_tokens, len(wanted) // TOKEN_BYTES) > 0:
                found.append(Prefix(self._index_of[neighbour], shared))
        return max(found, key=lambda prefix: prefix.tokens, default=None)

    def _ancestor_within(self, recorded: bytes | None, wanted: bytes) -> bytes | None:
        while recorded is not None and not wanted.startswith(recorded):
            recorded = self._parent[recorded]
        return recorded


def _shared_tokens(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // TOKEN_BYTES
    differs = np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count)
    return int(differs.argmax()) if differs.any() else count
