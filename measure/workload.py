"""The prompts of a sweep's batches, and how long their outputs must be."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kvfill.core.recording.reader import Recording
from kvfill.measure.backend import BatchShape, EngineInfo


@dataclass(frozen=True)
class Workload:
    info: EngineInfo
    output_len: int
    may_prefill: bool = False
    recording: Recording | None = None

    def shape(self, prompt_lengths: Mapping[int, int]) -> BatchShape:
        """With a real prefill, outputs are longer, so that all of them still overlap."""
        extra = self._head_start(prompt_lengths) if self.may_prefill else 0
        return BatchShape(prompt_lengths, self.output_len + extra, self.may_prefill)

    def prompts(self, context: int, batch: int, repeat: int) -> list[list[int]]:
        prompts = recorded_prompts(self.recording, context, batch) if self.recording else []
        seed = self.info.seed % (1 << 64), context, batch, repeat
        return prompts + random_prompts(self.info.vocab_size, context, batch - len(prompts), seed)

    def _head_start(self, prompt_lengths: Mapping[int, int]) -> int:
        """Tokens that the first request may generate while the last still waits for its prefill."""
        per_step = 1 + self.info.num_speculative_tokens
        budget = self.info.max_num_batched_tokens
        batch = sum(prompt_lengths.values())
        total = sum(length * count for length, count in prompt_lengths.items())
        if batch == 1 or total <= budget:
            return 0
        return -(-total // max(1, budget - batch * per_step)) * per_step


def random_prompts(vocab: int, context: int, count: int, seed: Sequence[int]) -> list[list[int]]:
    generator = np.random.default_rng(seed)
    tokens = generator.integers(vocab, size=(count, context), dtype=np.int32)
    # Equal last tokens would send the first step of every request to the same experts.
    tokens[:, -1] = generator.choice(vocab, count, replace=count > vocab)
    return list(tokens.tolist())


def recorded_prompts(recording: Recording, context: int, most: int) -> list[list[int]]:
    """Distinct recorded prompts that replay exactly when they are cut to this length."""
    found: dict[bytes, None] = {}
    for prompt in recording.manifest.prompts:
        cuttable = recording.manifest.can_cut(prompt)
        if len(found) < most and (
            prompt.tokens >= context if cuttable else prompt.tokens == context
        ):
            found[recording.tokens(prompt)[: context * 4]] = None
    return [array("i", tokens).tolist() for tokens in found]
