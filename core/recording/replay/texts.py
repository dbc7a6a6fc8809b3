"""A recording's prompts without their KV: what a client needs to send the text of a fill."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kvfill.core.recording.replay.stitching import Ints, Stitching

if TYPE_CHECKING:
    from kvfill.core.recording.reader import RecordingReader


@dataclass(frozen=True)
class Texts:
    lengths: Sequence[int]
    can_cut: Sequence[bool]  # whether each one's KV is right for a prefix too
    tokens: Callable[[int], Ints]
    stitching: Stitching | None

    @classmethod
    def of(cls, recording: RecordingReader, stitching: Stitching | None) -> Texts:
        manifest = recording.manifest

        @functools.lru_cache(maxsize=1024)
        def tokens(index: int) -> Ints:
            return np.frombuffer(recording.tokens(manifest.prompts[index]), "<i4").astype(np.int64)

        lengths = [prompt.tokens for prompt in manifest.prompts]
        return cls(lengths, list(map(manifest.can_cut, manifest.prompts)), tokens, stitching)

    def to_json(self) -> dict[str, Any]:
        assert self.stitching is not None
        return {
            "tokens": [self.tokens(index).tolist() for index in range(len(self.lengths))],
            "can_cut": list(self.can_cut),
            "unit": self.stitching.unit,
            "most_units": self.stitching.most_units,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Texts:
        tokens = [np.array(each, np.int64) for each in content["tokens"]]
        lengths, can_cut = list(map(len, tokens)), content["can_cut"]
        stitching = Stitching(lengths, can_cut, int(content["unit"]), int(content["most_units"]))
        return cls(lengths, can_cut, tokens.__getitem__, stitching)
