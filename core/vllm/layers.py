"""Describes the tensors that a worker registered, group by group."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kvfill.core.cache.block_size import BackendSizes, MultipleOf
from kvfill.core.cache.codec import Codec, dtype_name
from kvfill.core.cache.resolver import CacheLayer, Group, ResolvedGroup, resolve_split
from kvfill.core.vllm import compat, formats
from kvfill.errors import KVFillError
from kvfill.log import logger
from kvfill.plugins import Layer
from kvfill.plugins.inputs import LayerKind


def resolve_groups(
    vllm_config: Any, kv_cache_config: Any, kv_caches: Mapping[str, torch.Tensor]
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
        if missing := [name for name in specs if not torch.is_tensor(kv_caches.get(name))]:
            raise KVFillError(f"vLLM registered no cache tensor for {', '.join(missing)}")
        if not specs:
            resolved.append(ResolvedGroup(group, ()))
            continue
        shapes = {
            name: (kv_caches[name].shape, spec.tokens_per_state) for name, spec in specs.items()
        }
        split = resolve_split(group, shapes, _backend_sizes(vllm_config, specs))
        layers = [
            layer
            for name, spec in specs.items()
            for layer in _describe(vllm_config, group, split, name, spec, kv_caches[name])
        ]
        resolved.append(ResolvedGroup(group, layers, split))
    return resolved


def worker_rank(vllm_config: Any) -> int:
    """The rank within one data-parallel replica. Tensor-parallel ranks are consecutive in it."""
    parallel = vllm_config.parallel_config
    return int(parallel.rank % parallel.world_size)


def _describe(
    vllm_config: Any, group: Group, split: int, name: str, spec: Any, tensor: torch.Tensor
) -> Iterator[CacheLayer]:
    module = vllm_config.compilation_config.static_forward_context.get(name)
    backend = module.get_attn_backend().get_name() if module is not None else None
    isa = getattr(module, "isa", None)

    def layer(
        name: str,
        kind: LayerKind,
        shape: tuple[int, ...],
        codec: Codec,
        view: torch.Tensor,
        keeps_order: bool = True,
    ) -> CacheLayer:
        scaled = codec.dtype.itemsize == 1 and hasattr(module, "_k_scale_float")
        encoding = {
            "kind": kind,
            "shape": list(shape),
            "page_shape": list(view.shape[1:]),
            "kernel_block_size": group.block_size // split if group.is_positional else None,
            "dtype": dtype_name(codec.dtype),
            "format": codec.format,
            "key_channels": codec.key_channels,
            "value_channels": codec.value_channels,
            "scales": [module._k_scale_float, module._v_scale_float] if scaled else None,
            "backend": backend,
            "cpu_isa": isa,
            "tokens_per_page": group.block_span // split if group.is_positional else None,
        }
        description = Layer(
            name=name,
            kind=kind,
            shape=shape,
            dtype=codec.dtype,
            key_channels=codec.key_channels if kind != "state" else 0,
            shard=_shard(vllm_config, spec),
            encoding=encoding,
            page_bytes=math.prod(view.shape[1:]),
        )
        return CacheLayer(description, codec, view, keeps_order)

    view = tensor.view(torch.uint8)
    if group.kind == "state":
        offset, alignment = 0, compat.state_alignment(spec)
        for index, (shape, dtype) in enumerate(zip(spec.shapes, spec.dtypes, strict=True)):
            size = math.prod(shape) * dtype.itemsize
            plain = Codec("plain", dtype, math.prod(shape))
            codec = plain if dtype.is_floating_point else formats.opaque(size)
            state = view.narrow(3, offset, size)
            yield layer(f"{name}.state{index}", "state", tuple(shape), codec, state)
            offset += -(-size // alignment) * alignment
        return

    kind = formats.kind_of(spec, backend)
    codec = formats.codec_of(spec, vllm_config.cache_config.cache_dtype, isa)
    if group.kind == "ring":
        # It can hold integer positions among its floats.
        kind, codec = "ring", formats.opaque(sum(codec.record_bytes))
    shape = (view.shape[2], spec.num_kv_heads, codec.channels)
    yield layer(name, kind, shape, codec, view, formats.keeps_order(spec, isa))


def _shard(vllm_config: Any, spec: Any) -> int:
    parallel = vllm_config.parallel_config
    tp = parallel.tensor_parallel_size
    rank = worker_rank(vllm_config) % tp
    if not hasattr(spec, "num_kv_heads"):
        return 0 if spec.tp_replicated else int(rank)
    if spec.max_tp_shards:
        shards = spec.max_tp_shards
    elif not spec.head_size_v:
        shards = 1  # MLA's latent is the same on every rank.
    elif spec.num_kv_heads == 1:
        shards = vllm_config.model_config.get_total_num_kv_heads()
    else:
        shards = tp
    heads = rank // max(1, tp // shards)
    dcp = parallel.decode_context_parallel_size if spec.dcp_sharded else 1
    return int(heads * dcp + rank % dcp)


def _backend_sizes(vllm_config: Any, specs: Mapping[str, Any]) -> BackendSizes:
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
