"""Describes the tensors that a worker registered, group by group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from kvfill.core.cache.block_size import BackendSizes, MultipleOf
from kvfill.core.cache.resolver import Group, ResolvedGroup, resolve_split
from kvfill.core.vllm import compat
from kvfill.core.vllm.formats import AttentionFormats
from kvfill.core.vllm.registered import AttentionPages, Registered, SeparateTensors, StatePages
from kvfill.errors import KVFillError
from kvfill.log import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

KVCaches = Mapping[str, torch.Tensor | Sequence[torch.Tensor]]


def resolve_groups(
    vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, kv_caches: KVCaches
) -> list[ResolvedGroup]:
    allocated = {name for tensor in kv_cache_config.kv_cache_tensors for name in tensor.layers}
    resolved = []
    for group, vllm_group in zip(
        compat.describe_groups(vllm_config, kv_cache_config),
        kv_cache_config.kv_cache_groups,
        strict=True,
    ):
        # A name with no allocation is a second name for another layer's tensor.
        specs = {
            name: spec
            for name, spec in compat.layer_specs(vllm_group).items()
            if name in allocated and not group.skipped
        }
        if not specs:
            resolved.append(ResolvedGroup(group, ()))
            continue
        caches = {
            name: _registered(vllm_config, group, name, spec, kv_caches.get(name))
            for name, spec in specs.items()
        }
        pagings = {name: cache.paging for name, cache in caches.items()}
        split = resolve_split(group, pagings, _backend_sizes(vllm_config, specs))
        layers = [layer for cache in caches.values() for layer in cache.layers(split)]
        resolved.append(ResolvedGroup(group, layers, split))
    return resolved


def worker_rank(vllm_config: VllmConfig) -> int:
    """The rank within one data-parallel replica. Tensor-parallel ranks are consecutive in it."""
    parallel = vllm_config.parallel_config
    return int(parallel.rank % parallel.world_size)


def _registered(
    vllm_config: VllmConfig, group: Group, name: str, spec: KVCacheSpec, cache: object
) -> Registered:
    module = vllm_config.compilation_config.static_forward_context.get(name)
    formats = AttentionFormats(
        spec, module, vllm_config.cache_config.cache_dtype, group.kind == "window"
    )
    common = name, group, formats, _shard(vllm_config, spec), _replica_of(vllm_config, spec)
    if isinstance(cache, torch.Tensor):
        if cache.ndim != 4:
            raise KVFillError(
                f"{name} has shape {list(cache.shape)}, not [pages, heads, slots, content]"
            )
        return (StatePages if group.kind == "state" else AttentionPages)(*common, cache)
    if isinstance(cache, list | tuple) and cache and all(map(torch.is_tensor, cache)):
        return SeparateTensors(*common, cache)
    raise KVFillError(f"vLLM registered no cache tensor for {name}")


def _shard(vllm_config: VllmConfig, spec: KVCacheSpec) -> int:
    parallel = vllm_config.parallel_config
    tp = parallel.tensor_parallel_size
    rank = worker_rank(vllm_config) % tp
    if not hasattr(spec, "num_kv_heads"):
        return 0 if spec.tp_replicated else int(rank)
    if spec.max_tp_shards:
        shards = spec.max_tp_shards
    elif not spec.head_size_v and spec.num_kv_heads == 1:
        shards = 1  # MLA's latent is the same on every rank.
    elif spec.num_kv_heads == 1:
        shards = vllm_config.model_config.get_total_num_kv_heads()
    else:
        shards = tp
    heads = rank // max(1, tp // shards)
    dcp = parallel.decode_context_parallel_size if spec.dcp_sharded else 1
    return int(heads * dcp + rank % dcp)


def _replica_of(vllm_config: VllmConfig, spec: KVCacheSpec) -> int | None:
    """Only by what a spec declares: `_shard` also guesses, which a recording cannot afford."""
    parallel, rank = vllm_config.parallel_config, worker_rank(vllm_config)
    shards = 1 if getattr(spec, "tp_replicated", False) else getattr(spec, "max_tp_shards", None)
    if not shards or parallel.decode_context_parallel_size > 1:
        return None
    first = rank - rank % max(1, parallel.tensor_parallel_size // shards)
    return None if first == rank else int(first)


def _backend_sizes(vllm_config: VllmConfig, specs: Mapping[str, KVCacheSpec]) -> BackendSizes:
    sizes = {}
    modules = vllm_config.compilation_config.static_forward_context
    for name in specs.keys() & modules.keys():
        backend = modules[name].get_attn_backend()
        try:
            listed = backend.get_supported_kernel_block_sizes(specs[name])
        except Exception as error:  # The tensors decide; this only cross-checks them.
            logger.debug("%s lists no kernel block sizes: %r", backend, error)
            continue
        sizes[backend.get_name()] = [
            size if isinstance(size, int) else MultipleOf(size.base) for size in listed
        ]
    return sizes
