"""Finds the recorded prompt whose KV a request can use, without a scan."""

from bisect import bisect_left
from collections.abc import Iterable

TOKEN_BYTES = 4


class PromptIndex:
    """Prompts are 32-bit tokens as bytes. A prompt's last token is in nobody's KV."""

    def __init__(self, prompts: Iterable[bytes], prefixes_match: bool) -> None:
        self._prefixes_match = prefixes_match
        self._whole = {prompt[:-TOKEN_BYTES]: entry for entry, prompt in enumerate(prompts)}
        self._sorted = sorted(self._whole)

    def find(self, prompt: bytes) -> int | None:
        wanted = prompt[:-TOKEN_BYTES]
        if (entry := self._whole.get(wanted)) is not None or not self._prefixes_match:
            return entry
        # Whatever starts with `wanted` sorts directly after it.
        at = bisect_left(self._sorted, wanted)
        if at < len(self._sorted) and self._sorted[at].startswith(wanted):
            return self._whole[self._sorted[at]]
        return None
