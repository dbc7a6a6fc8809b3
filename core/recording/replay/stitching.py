"""Which recorded token stands at each position of a stitched context.

The passages, each without its attention sink, are laid end to end in a stream, which only the
first one's sink opens. A context has the stream's first unit, then goes round the rest of it, and
ends with one passage, of which nothing comes earlier. A unit is a whole number of every layer's
pages, so all but the last passage is copied page by page.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfill.core.recording.errors import RecordingError

if TYPE_CHECKING:  # A client builds prompts by this too, and needs no torch.
    from kvfill.core.recording.manifest import Manifest

Ints = NDArray[np.int64]

# Attention parks on a text's first tokens. Repeated all over a context, they would drown it.
SINK_TOKENS = 16
# A last passage that is chosen for a prompt ends in the second half of so many tokens.
CHOSEN_TOKENS = 1024
DEFAULT_BANK_MIB = 2048
# The stream takes at most one part in so many of the bank. The recorded files get the rest. Of the
# default bank that is all a device has room for on vLLM's defaults, and any more of the stream
# would cross the bus at every admission.
STREAM_SHARE = 8
# A key holds the context's length, where its last passage ends among all tokens, and a salt.
LENGTH_BITS, ENDING_BITS, SALT_BITS = 24, 31, 8


class Stitches(NamedTuple):
    """Contexts, with an item for each."""

    length: Ints  # tokens to fill
    passage: Ints  # the last one
    end: Ints  # how many of its tokens it runs to
    last_start: Ints  # where it takes over from the stream
    salt: Ints

    def at(self, index: Ints | NDArray[np.bool_]) -> Stitches:
        return Stitches(*(field[index] for field in self))


class Stitching:
    """It depends only on the manifest and the bank's size, so all processes agree on it."""

    def __init__(
        self, lengths: Sequence[int], can_cut: Sequence[bool], unit: int, most_units: int
    ) -> None:
        """`lengths` are the recorded prompts', and `most_units` what the stream has room for."""
        self.lengths: Ints = np.array(lengths, np.int64) - 1
        self.unit, self.most_units = unit, most_units
        self.sinks: Ints = np.minimum(SINK_TOKENS, self.lengths // 2)
        self._first_endings = np.cumsum(self.lengths) - self.lengths
        if self.lengths.sum() >> ENDING_BITS:
            raise RecordingError(f"stitching takes at most {1 << ENDING_BITS} recorded tokens")
        # A recurrent state, or a window of which only the end was kept, is right for one length.
        self.latest_ends: Ints = np.where(
            can_cut, self.lengths.clip(0, CHOSEN_TOKENS), self.lengths
        )
        self.earliest_ends: Ints = np.where(can_cut, self.latest_ends // 2 + 1, self.lengths)

        # Passage p's tokens after its sink are those of the stream from `_starts[p]`.
        self._starts = np.cumsum([self.sinks[0], *(self.lengths - self.sinks)])
        self.stream_tokens = max(2, min(int(self._starts[-1]) // unit, most_units)) * unit

    @classmethod
    def of(cls, manifest: Manifest, bank_mib: int) -> Stitching:
        streamed = [
            [
                (layer.tokens_per_page, layer.page_bytes)
                for layer in rank.values()
                if layer.tokens_per_page and not layer.final_window
            ]
            for rank in manifest.ranks
        ]
        span = math.lcm(*(tokens for rank in streamed for tokens, _ in rank))
        unit = span * -(-SINK_TOKENS // span)
        unit_bytes = max(sum(unit // tokens * size for tokens, size in r) for r in streamed)
        lengths = [prompt.tokens for prompt in manifest.prompts]
        can_cut = [manifest.can_cut(prompt) for prompt in manifest.prompts]
        return cls(lengths, can_cut, unit, (bank_mib << 20) // STREAM_SHARE // max(1, unit_bytes))

    def ending_for(self, prompt_hash: int, passage: int | None = None) -> tuple[int, int]:
        """A last passage, unless one is given, and its end, for a prompt that ends with none."""
        rest, by_hash = divmod(prompt_hash, len(self.lengths))
        passage = by_hash if passage is None else passage
        earliest, latest = int(self.earliest_ends[passage]), int(self.latest_ends[passage])
        return passage, earliest + rest % (latest - earliest + 1)

    def key(self, length: int, passage: int, end: int, last_token: int) -> int:
        """All that a worker needs. Contexts that end alike still differ if their last tokens do."""
        if length >> LENGTH_BITS:
            raise RecordingError(f"a stitched context has under {1 << LENGTH_BITS} tokens")
        ending = int(self._first_endings[passage]) + end - 1
        salt = (ending * 37 + last_token * 101) % (1 << SALT_BITS)
        return (length << ENDING_BITS | ending) << SALT_BITS | salt

    def stitches(self, keys: Ints) -> Stitches:
        rest, salt = np.divmod(keys, 1 << SALT_BITS)
        length, ending = np.divmod(rest, 1 << ENDING_BITS)
        passage = np.searchsorted(self._first_endings, ending, "right") - 1
        end = ending - self._first_endings[passage] + 1
        last_start = np.maximum(length - end + self.sinks[passage], self.sinks[0])
        return Stitches(length, passage, end, last_start, salt)

    def stream_tokens_at(self, stitches: Stitches, tokens: Ints) -> Ints:
        """The stream's token for each of these positions in the contexts."""
        ring = self.stream_tokens // self.unit - 1
        # The last passage's own text would let the model, or a drafter, copy what comes next.
        own_first = (self._starts[:-1] // self.unit).clip(1, ring + 1)
        own_stop = (-(-self._starts[1:] // self.unit)).clip(1, ring + 1)
        others = ring - (own_stop - own_first)
        others[others == 0] = ring
        units, within = np.divmod(tokens, self.unit)
        after_own = (units + stitches.salt) % others[stitches.passage]
        in_ring = 1 + (own_stop[stitches.passage] - 1 + after_own) % ring
        return np.where(units > 0, in_ring * self.unit + within, within)

    def stream_origins(self) -> tuple[Ints, Ints]:
        """The passage of each of the stream's tokens, and its position there."""
        sink, total = self._starts[0], self._starts[-1]
        at = np.arange(self.stream_tokens)
        at = np.where(at < total, at, sink + (at - sink) % (total - sink))
        passages = (np.searchsorted(self._starts, at, "right") - 1).clip(0)
        return passages, at - self._starts[passages] + self.sinks[passages]
