"""The prompts of a sweep's batches, and how long their outputs must be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvfill.core.recording.replay.texts import Texts
from kvfill.measure.backend import Backend, BatchShape, EngineInfo
from kvfill.measure.inputs.lengths import Mix, OneLength, Range
from kvfill.measure.inputs.passages import Continuing, continuing, stitched_prompts


@dataclass(frozen=True)
class Workload:
    info: EngineInfo
    output_len: int
    prefilled_tokens: int = 0  # the most of a prompt that the engine computes
    texts: Texts | None = None  # of the recording that is replayed
    traffic: Mix | None = None  # from a file, in place of contexts
    may_prefill: bool = False  # Its strategy does not fill every prompt.

    @property
    def stitches(self) -> bool:
        return bool(self.texts and self.texts.stitching)

    def mixes(self, contexts: Sequence[int | tuple[int, int]]) -> dict[Mix, int]:
        """Each mix to measure, and the longest context that was asked of it."""
        if self.traffic:
            return {self.traffic: self.traffic.longest}
        asked = {}
        for context in contexts:
            shortest, longest = (context, context) if isinstance(context, int) else context
            fitted = self._with_room_for_output(longest)
            asked[min(shortest, fitted), fitted] = longest
        return {
            OneLength(high) if low == high else Range(low, high, self.info.seed): longest
            for (low, high), longest in asked.items()
        }

    def shape(self, prompt_lengths: Mapping[int, int]) -> BatchShape:
        """With a real prefill, outputs are longer, so that all of them still overlap."""
        extra = self._head_start(prompt_lengths)
        return BatchShape(prompt_lengths, self.output_len + extra, self.prefilled_tokens > 1)

    def shape_of(self, mix: Mix, batch: int) -> BatchShape:
        return self.shape(Counter(mix.lengths(batch)))

    def prompts(self, mix: Mix, batch: int, repeat: int) -> Iterable[list[int]]:
        return mix.prompts(batch) or self.made_up_prompts(mix.lengths(batch), repeat)

    def made_up_prompts(self, lengths: Sequence[int], repeat: int) -> Iterator[list[int]]:
        """The one place that turns lengths into prompts. They may come in another order.

        They come one at a time, since a list takes several times the bytes of a request's body.
        """
        seed = max(lengths), len(lengths), repeat
        others: list[int] = []
        for length, count in Counter(lengths).items():
            recorded = recorded_prompts(self.texts, length, count) if self.texts else []
            yield from map(list, recorded)
            others += [length] * (count - len(recorded))
        if not self.stitches:
            yield from random_prompts(self.info.vocab_size, others, self._seeded(seed))
        else:
            yield from self.passages(others, seed)

    def passages(self, lengths: Sequence[int], seed: Sequence[int] = ()) -> Iterator[list[int]]:
        """For a fill that stitches."""
        assert self.texts
        return stitched_prompts(self.texts, lengths, self._seeded(seed))

    @cached_property
    def rest_of_passage(self) -> Continuing:
        assert self.texts
        return continuing(self.texts)

    def _seeded(self, seed: Sequence[int]) -> tuple[int, ...]:
        return self.info.seed % (1 << 64), *seed

    def _with_room_for_output(self, context: int) -> int:
        most = self.info.max_model_len
        if most - self.output_len < context <= most:
            longest = longest_context(self.info, self.output_len)
            return longest if longest >= 2 else context
        return context

    def _head_start(self, prompt_lengths: Mapping[int, int]) -> int:
        """Tokens that the first request may generate while the last still waits for its prefill."""
        per_step = 1 + self.info.num_speculative_tokens
        budget = self.info.max_num_batched_tokens
        batch = sum(prompt_lengths.values())
        total = sum(
            min(length, self.prefilled_tokens) * count for length, count in prompt_lengths.items()
        )
        if batch == 1 or total <= budget:
            return 0
        return -(-total // max(1, budget - batch * per_step)) * per_step


def longest_context(info: EngineInfo, output_len: int) -> int:
    return info.max_model_len - output_len - info.head_start_tokens


def random_prompts(vocab: int, lengths: Sequence[int], seed: Sequence[int]) -> Iterator[list[int]]:
    generator = np.random.default_rng(seed)
    # Equal last tokens would send the first step of every request to the same experts.
    last_tokens = generator.choice(vocab, len(lengths), replace=len(lengths) > vocab)
    for length, last_token in zip(lengths, last_tokens.tolist(), strict=True):
        yield [*generator.integers(vocab, size=length - 1).tolist(), last_token]


def recorded_prompts(texts: Texts, context: int, most: int) -> list[tuple[int, ...]]:
    """Distinct recorded prompts that replay exactly when they are cut to this length."""
    found: dict[tuple[int, ...], None] = {}
    for index, (length, can_cut) in enumerate(zip(texts.lengths, texts.can_cut, strict=True)):
        if len(found) < most and (length >= context if can_cut else length == context):
            found[tuple(texts.tokens(index)[:context].tolist())] = None
    return list(found)


def has_room_for(backend: Backend, shape: BatchShape, output_len: int) -> bool:
    """Whether that batch could also decode so many tokens."""
    if max(shape.prompt_lengths) > longest_context(backend.info, output_len):
        return False
    return not backend.exceeded_limit(shape._replace(output_len=output_len))
