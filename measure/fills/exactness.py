"""Tests a replay's claim to be exact against a real prefill on the same engine."""

import math
import statistics
from collections.abc import Sequence

from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.local.engine import InProcessEngine, Logprobs
from kvfill.measure.fills.caveats import FillKind
from kvfill.plugins.discovery import PREFILL

# What two equally right computations can differ by in a log-probability even when the engine's
# own two ways happen to agree: a few steps between logits of about 16.
ROUNDING = {"torch.float32": 0.002, "torch.float16": 0.05}
BFLOAT16_ROUNDING = 0.3
# Times the engine's own rounding, for the typical prompt and then again for the worst one.
MARGIN = 4
# Each sampled prompt costs two real prefills, and a very short one says little of its KV.
SAMPLED_PROMPTS, SAMPLED_TOKENS, TELLING_LENGTH = 3, 4096, 256


def sample_of(prompts: Sequence[list[int]]) -> list[list[int]]:
    """A few to check a new recording on, and only one if all are long."""
    chosen = sorted(prompts, key=lambda prompt: abs(len(prompt) - TELLING_LENGTH))[:SAMPLED_PROMPTS]
    return chosen if sum(map(len, chosen)) <= SAMPLED_TOKENS else chosen[:1]


def exactness_caveats(name: str, agrees: bool | None) -> list[Caveat]:
    kind = FillKind.EXACTNESS_UNCHECKED if agrees is None else FillKind.NOT_EXACT
    return [] if agrees else [kind(name=name)]


class ExactnessCheck:
    """A replay decodes the last prompt token, which a prefill computes with the others.

    So it may differ from a prefill by as much as this engine's decode does. That is measured on
    the next token: once decoded, and once at the end of a longer prefill.
    """

    def __init__(self, engine: InProcessEngine, prompts: Sequence[list[int]]) -> None:
        self._engine = engine
        self._prompts = [p for p in prompts if len(p) + 2 <= engine.info.max_model_len]
        engine.set_strategy(PREFILL)
        decoded = engine.top_logprobs(self._prompts, 2)
        self._real = [first for first, _ in decoded]
        longer = [[*p, _likeliest(f)] for p, f in zip(self._prompts, self._real, strict=True)]
        prefilled = engine.top_logprobs(longer, 1)
        own = [_distance(a[1], b[0]) for a, b in zip(decoded, prefilled, strict=True)]
        floor = ROUNDING.get(str(engine.config.model_config.dtype), BFLOAT16_ROUNDING)
        self._limit = MARGIN * max(own, default=0) + floor

    def agrees(self, choice: object) -> bool | None:
        """None if it cannot be told: with no room for two tokens, or no finite logprobs."""
        if not (self._prompts and all(self._real) and math.isfinite(self._limit)):
            return None
        self._engine.set_strategy(choice)
        self._engine.wipe_cache()
        replayed = self._engine.top_logprobs(self._prompts, 1)
        gaps = [_distance(real, ours) for real, (ours,) in zip(self._real, replayed, strict=True)]
        return statistics.median(gaps) <= self._limit and max(gaps) <= MARGIN * self._limit


def _likeliest(logprobs: Logprobs) -> int:
    return next(iter(logprobs), 0)


def _distance(one: Logprobs, other: Logprobs) -> float:
    """The largest difference. A token that one lacks has at most its lowest log-probability."""
    if not (one and other):
        return math.inf
    lowest, other_lowest = min(one.values()), min(other.values())
    return max(
        max(logprob - other.get(token, other_lowest) for token, logprob in one.items()),
        max(logprob - one.get(token, lowest) for token, logprob in other.items()),
    )
