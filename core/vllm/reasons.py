"""Why a request is not filled."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvfill.core.vllm import compat

if TYPE_CHECKING:
    from vllm.v1.request import Request

# The reason as receipts and metrics spell it, and the warning's words. None: nothing to warn of.
REASONS: dict[str, str | None] = {
    "prompt_logprobs": "it asks for prompt logprobs, which only a real prefill gives",
    "skips_cache": "it asks not to read any cached KV",
    "pooling": "it is a pooling request, which needs every token's hidden state",
    "prompt_embeds": "its prompt holds embeddings",
    "multimodal": "its prompt is multimodal",
    "streaming_input": "its prompt arrives in pieces",
    "invalid_params": "its kv_transfer_params are not valid, as its receipt says",
    "all_uncached": None,
    "not_offered": "the strategy supplies none of its tokens",
    "strategy_error": "the strategy failed on it",
    "recording_changed": "a file of the recording has changed",
    "supplied_elsewhere": None,
    "nothing_to_fill": None,
}


def reason_to_decline(request: Request) -> str | None:
    if request.pooling_params is not None:
        return "pooling"
    if compat.refuses_external_kv(request):
        asks_logprobs = request.sampling_params.prompt_logprobs is not None
        return "prompt_logprobs" if asks_logprobs else "skips_cache"
    if request.prompt_embeds is not None or request.prompt_token_ids is None:
        return "prompt_embeds"
    if request.mm_features:
        return "multimodal"
    return "streaming_input" if request.resumable else None
