"""What the connector needs of vLLM's internals: its private names, and each difference between
the supported versions, found by feature and not by number."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.model_executor.layers import rotary_embedding
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.torch_utils import available_cpu_count

from kvfill.core.cache.resolver import Group, GroupKind
from kvfill.core.fill.replay.spare import SpareResources

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
    from vllm.v1.request import Request

# Without this hook, the only sign of a sleep is that the scheduler is told to reset its cache.
WORKERS_HEAR_OF_WAKING = hasattr(KVConnectorBase_V1, "restore_kv_caches")

KINDS: dict[str, GroupKind] = {
    "Mamba": "state",
    "CircularBuffer": "ring",
    "SlidingWindow": "window",
    "ChunkedLocalAttention": "window",
}


def layer_specs(group: Any) -> dict[str, KVCacheSpec]:
    """The spec of each of the group's layers on this worker."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    spec = group.kv_cache_spec
    if hasattr(spec, "kv_cache_specs"):
        # A layer that shares another's KV is named in the group but has no spec.
        return {name: own for name, own in spec.kv_cache_specs.items() if name in group.layer_names}
    return dict.fromkeys(group.layer_names, spec)


def describe_groups(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> list[Group]:
    """One entry for each of vLLM's groups, so that one with no cache shifts no index."""
    return [
        _describe_group(index, group, vllm_config, kv_cache_config)
        for index, group in enumerate(kv_cache_config.kv_cache_groups)
    ]


def _describe_group(
    index: int, group: Any, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig
) -> Group:
    dcp = vllm_config.parallel_config.decode_context_parallel_size
    # These hold even where the group has no layer on this pipeline stage.
    if hasattr(group, "kv_cache_specs"):
        sized, specs = group, list(group.distinct_specs)
    else:
        sized = group.kv_cache_spec
        specs = list(getattr(sized, "kv_cache_specs", {"": sized}).values())
    # The kind is in the manager's class, or in the spec's where groups do not name a manager.
    manager = getattr(group, "manager_cls", None)
    lineage = [
        base.__name__.removesuffix("Manager").removesuffix("Spec")
        for base in (manager or type(specs[0])).__mro__
    ]
    kind: GroupKind = next((KINDS[name] for name in lineage if name in KINDS), "full")

    skipped = None
    if not group.enable_kv_transfer:
        skipped = "opts out of KV transfer"
    elif "EncoderOnlyAttention" in lineage or not all(spec.has_layer_views for spec in specs):
        skipped = "has no cache"

    zeroed = kv_cache_config.needs_kv_cache_zeroing and getattr(
        manager, "zeroes_new_blocks", kind != "state"
    )
    # Older Triton attention sets every per-token-head scale to 1 in its first forward pass.
    rescaled = not WORKERS_HEAR_OF_WAKING and any(
        hasattr(spec, "kv_quant_mode") and spec.kv_quant_mode.is_per_token_head for spec in specs
    )
    on_host = getattr(group, "host_resident", False)  # Its block IDs are another pool's.
    return Group(
        index=index,
        kind=kind,
        block_size=sized.block_size,
        block_span=sized.block_size * (dcp if sized.dcp_sharded else 1),
        num_blocks=kv_cache_config.hisparse_host_num_blocks
        if on_host
        else kv_cache_config.num_blocks,
        skipped=skipped,
        window_tokens=_window_tokens(group, specs[0]) if "SlidingWindow" in lineage else None,
        backs_only_window="DFlashSlidingWindow" in lineage,
        keeps_startup_fill=not (zeroed or rescaled or kind == "ring"),
        fill_replaces_zeroing=bool(
            zeroed
            and not (on_host or skipped)
            and _knows_every_spec(group, vllm_config, kv_cache_config)
            and all(spec.page_size_bytes == spec.real_page_size_bytes for spec in specs)
        ),
    )


def _window_tokens(group: Any, spec: KVCacheSpec) -> int:
    if hasattr(group, "sliding_window_reach"):
        return max(1, int(group.sliding_window_reach))
    return max(1, int(spec.sliding_window - 1 + getattr(spec, "extra_retained_tokens", 0)))


def _knows_every_spec(group: Any, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> bool:
    """An older scheduler is given one spec for a group, of the first pipeline stage's layers."""
    if hasattr(group, "kv_cache_specs"):
        return True
    # A tensor holds layers of one shape.
    names = set(group.layer_names)
    return vllm_config.parallel_config.pipeline_parallel_size == 1 and any(
        names <= set(tensor.layers) for tensor in kv_cache_config.kv_cache_tensors
    )


def spare_resources(vllm_config: VllmConfig) -> SpareResources:
    """Within a container's limits, which the workers on one machine share."""
    parallel = vllm_config.parallel_config
    return SpareResources(
        _unbudgeted_share(vllm_config),
        workers_on_host=parallel.local_world_size * max(1, parallel.data_parallel_size_local),
        host_memory_limit=get_cgroup_memory_limit(),
        host_cpus=available_cpu_count(),
    )


def _unbudgeted_share(vllm_config: VllmConfig) -> float:
    """Of a device's memory. With an extensible cache, vLLM by default leaves none."""
    cache = vllm_config.cache_config
    if cache.kv_cache_memory_bytes:  # vLLM then has no budget as a share of the device.
        return 1.0
    return 1 - float(
        getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
    )


def state_alignment(spec: KVCacheSpec) -> int:
    return int(getattr(spec, "state_alignment", 1))


def has_several_mtp_modules(speculative_config: Any) -> bool:
    return bool(getattr(speculative_config, "use_multi_module_mtp", bool)())


def refuses_external_kv(request: Request) -> bool:
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def rotary_modules() -> list[torch.nn.Module]:
    """All that vLLM has built in this process, a drafter's and a skipped vision tower's too."""
    return list(rotary_embedding._ROPE_DICT.values())


def kv_scales(attention: Any) -> list[float] | None:
    """A layer's own scales for keys and for values, read with no wait for the device."""
    if not hasattr(attention, "_k_scale_float"):
        return None
    return [attention._k_scale_float, attention._v_scale_float]
