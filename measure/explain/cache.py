"""The bytes of KV and of recurrent state that a step must move on one device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kvfill.core.vllm.compat import layer_specs
from kvfill.measure.explain.step import Step, Uncountable

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# A spec tells what a layer stores, and not what it reads. These classes read what `_pages` says;
# another one, even a subclass, may choose its tokens in a way of its own.
KNOWN_LAYERS = {
    *("Attention", "ChunkedLocalAttention", "StaticSinkAttention", "PrefillPrefixLMAttention"),
    *("MLAAttention", "MultiHeadLatentAttention", "DeepseekV32Attention"),
    *("DeepseekV32IndexerCache", "DeepseekV32ROCmIndexerCache", "KimiK3IndexerCache"),
}


class Pages(NamedTuple):
    """A layer that reads some of a request's tokens."""

    bytes_per_token: float
    window: int | None = None
    chunk: int | None = None
    top_k: int | None = None
    sinks: int = 0

    def bytes_of(self, length: int, queries: float) -> float:
        """A request's drafts read the same tokens, unless each chooses its own."""
        tokens: float = length
        if self.window:
            tokens = min(tokens, self.window + queries - 1)
        if self.chunk:
            tokens = (length - 1) % self.chunk + 1
        if self.top_k:
            tokens = min(tokens, self.top_k * queries)
        return (tokens + self.sinks) * self.bytes_per_token


class State(NamedTuple):
    """A recurrent layer, which reads its state and writes it back."""

    convolution_bytes: int
    matrix_bytes: int  # It is saved after each draft too, as any of them may be the last accepted.

    def bytes_of(self, length: int, queries: float) -> float:
        return 2 * self.convolution_bytes + (1 + queries) * self.matrix_bytes


class Compressor(NamedTuple):
    """DeepSeek V4's. It saves a state for each token, and reads it once, to compress its group."""

    bytes_per_token: float

    def bytes_of(self, length: int, queries: float) -> float:
        return 2 * queries * self.bytes_per_token


Layer = Pages | State | Compressor


class Cache(NamedTuple):
    """The layers of one model."""

    each_pass: list[Layer]
    first_pass: list[Layer]  # those that a draft model reads only once a step

    def bytes_of(self, step: Step, passes: int) -> float:
        """A draft model's passes after the first each compute one token."""
        first = _bytes_of(self.each_pass + self.first_pass, step.lengths, step.tokens_per_request)
        return first + (passes - 1) * _bytes_of(self.each_pass, step.lengths, 1)


def cache_of(
    model: Module, config: VllmConfig, kv_cache_config: KVCacheConfig, once: Collection[str] = ()
) -> Cache:
    """A layer that shares another's KV reads it again, so it counts too."""
    if config.attention_config.hisparse_config:
        raise Uncountable("HiSparse keeps part of it on the host")
    specs = {
        name: spec
        for group in kv_cache_config.kv_cache_groups
        for name, spec in layer_specs(group).items()
    }
    paths = {module: path.split(".") for path, module in model.named_modules()}
    cache = Cache([], [])
    for name, module in config.compilation_config.static_forward_context.items():
        spec = specs.get(getattr(module, "kv_sharing_target_layer_name", None) or name)
        if spec and module in paths:
            layer = (
                _state(config, spec) if hasattr(spec, "shapes") else _pages(config, module, spec)
            )
            is_once = any(part in once for part in paths[module])
            (cache.first_pass if is_once else cache.each_pass).append(layer)
    return cache


def _bytes_of(layers: Sequence[Layer], lengths: Sequence[int], queries: float) -> float:
    return sum(
        count * layer.bytes_of(length, queries)
        for layer, count in Counter(layers).items()
        for length in lengths
    )


def _pages(config: VllmConfig, module: Any, spec: Any) -> Layer:
    kind = type(module).__name__
    ranks = config.parallel_config.decode_context_parallel_size if spec.dcp_sharded else 1
    bytes_per_token = spec.real_page_size_bytes / spec.block_size / ranks
    if config.model_config.hf_text_config.model_type == "deepseek_v4":
        return _of_deepseek_v4(module, bytes_per_token)
    if kind not in KNOWN_LAYERS:
        raise Uncountable(f"kvfill does not know which tokens a {kind} reads")
    is_sparse = getattr(module, "use_sparse", False)
    return Pages(
        bytes_per_token,
        # From the module: without the hybrid manager, a spec may no longer tell of its window.
        window=getattr(module, "sliding_window", None),
        chunk=getattr(module, "attention_chunk_size", None),
        top_k=_top_k(config) if is_sparse else None,
        sinks=getattr(module, "sink_len", 0),
    )


def _of_deepseek_v4(module: Any, bytes_per_token: float) -> Layer:
    """Its layers have a window of plain tokens, and before that a cache of compressed groups."""
    kind = type(module).__name__
    if kind == "CompressorStateCache":
        return Compressor(bytes_per_token)
    if kind == "DeepseekV4SWACache":
        return Pages(bytes_per_token, window=module.window_size)
    if not hasattr(module, "compress_ratio"):
        raise Uncountable(f"kvfill does not know which tokens a {kind} reads")
    indexer = getattr(module, "indexer", None)
    return Pages(bytes_per_token, top_k=indexer and indexer.topk_tokens * module.compress_ratio)


def _top_k(config: VllmConfig) -> int:
    """Some layers have no indexer, and read the tokens that an earlier one chose."""
    for module in config.compilation_config.static_forward_context.values():
        if top_k := getattr(getattr(module, "indexer", None), "topk_tokens", None):
            return int(top_k)
    raise Uncountable("the sparse attention has no indexer that tells how many tokens it chooses")


def _state(config: VllmConfig, spec: Any) -> State:
    if config.cache_config.use_replayssm:
        raise Uncountable("with --use-replayssm, a state is written only now and then")
    sizes = [0, 0]
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        sizes[len(shape) > 2] += math.prod(shape) * dtype.itemsize
    return State(*sizes)
