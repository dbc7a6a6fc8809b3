"""Has the model write passages, each from an opening of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from vllm import SamplingParams

from kvfill.core.starter.openings import OPENINGS
from kvfill.core.vllm.own_requests import OwnRequests, Task

if TYPE_CHECKING:
    from vllm.config import ModelConfig

WRITING_TASK = "Writing passages"
# Greedy text would soon repeat itself.
WRITING = {"temperature": 0.9, "top_k": 40}
# For a model that has no tokenizer, and so opens each passage with seeded tokens.
OPENING_TOKENS = 8


def write_passages(
    requests: OwnRequests, model: ModelConfig, numbers: range, tokens: int
) -> Task[list[list[int]]]:
    """Each number has its own opening and seed."""
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer, tokens = cached_tokenizer_from_config(model), min(tokens, model.max_model_len)
    generation_config, asked = model.try_get_generation_config(), []
    for number in numbers:
        # For a folder with no tokenizer's files, transformers may build one that encodes nothing.
        text = OPENINGS[number % len(OPENINGS)]
        opening = [] if tokenizer is None else list(tokenizer.encode(text))
        if not opening:
            generator = np.random.default_rng(number)
            opening = generator.integers(model.get_vocab_size(), size=OPENING_TOKENS).tolist()
        opening = opening[: max(1, tokens // 2)]
        rest = tokens - len(opening)
        params = SamplingParams(
            max_tokens=rest, min_tokens=rest, seed=number, ignore_eos=True, **WRITING
        )
        # So that `min_tokens` keeps the tokens that end a text out of it.
        params.update_from_generation_config(
            generation_config, getattr(tokenizer, "eos_token_id", None)
        )
        asked.append((opening, params))
    return (yield from requests.generate(WRITING_TASK, asked))
