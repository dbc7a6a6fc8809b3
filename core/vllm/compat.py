"""What the connector needs of vLLM's internals: its private names, and each difference between
the supported versions, found by feature and not by number."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.third_party import pynvml
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvfill.core.cache.resolver import Group, GroupKind
from kvfill.core.fill.replay.spare import SpareResources

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheSpec
    from vllm.v1.request import Request

# Without this hook, the only sign of a sleep is that the scheduler is told to reset its cache.
WORKERS_HEAR_OF_WAKING = hasattr(KVConnectorBase_V1, "restore_kv_caches")
# In the blocks that an admission needs. No name tells that, but this field came with it.
COUNTS_A_LOADED_STATES_BLOCK = hasattr(KVCacheConfig, "global_kv_cache_groups")

# By the name of a group's manager or, where groups name none, of its spec, less that last word.
KINDS: dict[str, GroupKind] = {
    "Mamba": "state",
    "CircularBuffer": "ring",
    **dict.fromkeys(("SlidingWindow", "SlidingWindowMLA", "DFlashSlidingWindow"), "window"),
    "ChunkedLocalAttention": "window",
    **dict.fromkeys(("FullAttention", "SinkFullAttention", "MLAAttention", "RSWA"), "full"),
    **dict.fromkeys(("CrossAttention", "EncoderOnlyAttention", "HiddenStateCache"), "full"),
    **dict.fromkeys(("HiSparseHost", "HiSparseHot", "HiSparseDevice"), "full"),
    **dict.fromkeys(("HiSparseSource", "HiSparseResident"), "full"),  # their names until 0.35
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
    sized = group if hasattr(group, "kv_cache_specs") else group.kv_cache_spec
    specs = _specs_on_every_stage(index, group, kv_cache_config)
    manager = getattr(group, "manager_cls", None)
    kind_class = manager or type(specs[0])
    lineage = [
        base.__name__.removesuffix("Manager").removesuffix("Spec") for base in kind_class.__mro__
    ]
    kind: GroupKind = next((KINDS[name] for name in lineage if name in KINDS), "full")
    # A model's own spec only adds fields, but a manager of its own decides which blocks are kept.
    is_known = bool(KINDS.keys() & (lineage[:1] if manager else lineage))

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
    on_host = group.host_resident  # Its block IDs are another pool's.
    return Group(
        index=index,
        kind=kind,
        block_size=sized.block_size,
        block_span=sized.block_size * (dcp if sized.dcp_sharded else 1),
        num_blocks=kv_cache_config.hisparse_host_num_blocks
        if on_host
        else kv_cache_config.num_blocks,
        skipped=skipped,
        unknown_kind=None if is_known else kind_class.__name__,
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


def _specs_on_every_stage(
    index: int, group: Any, kv_cache_config: KVCacheConfig
) -> list[KVCacheSpec]:
    """A group may have no layer on this pipeline stage."""
    if hasattr(kv_cache_config, "global_kv_cache_groups"):
        planned = kv_cache_config.global_kv_cache_groups
        # A worker may add groups of its own to those that were planned.
        return list((planned[index] if index < len(planned) else group).kv_cache_specs.values())
    if hasattr(group, "kv_cache_specs"):
        return list(group.distinct_specs)
    spec = group.kv_cache_spec
    return list(spec.kv_cache_specs.values()) if hasattr(spec, "kv_cache_specs") else [spec]


def _window_tokens(group: Any, spec: KVCacheSpec) -> int:
    if hasattr(group, "sliding_window_reach"):
        return max(1, int(group.sliding_window_reach))
    return max(1, int(spec.sliding_window - 1 + spec.extra_retained_tokens))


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
    known_workers = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
    return SpareResources(
        _unbudgeted_share(vllm_config),
        # A dense model's ranks, and those behind a load balancer, are each told they are alone.
        workers_on_host=max(known_workers, _gpus_on_host()),
        host_memory_limit=get_cgroup_memory_limit(),
        host_cpus=available_cpu_count(),
    )


def _gpus_on_host() -> int:
    """NVML also counts those that CUDA_VISIBLE_DEVICES hides from this process."""
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return torch.accelerator.device_count()


def _unbudgeted_share(vllm_config: VllmConfig) -> float:
    """Of a device's memory. With an extensible cache, vLLM by default leaves none."""
    cache = vllm_config.cache_config
    if cache.kv_cache_memory_bytes:  # vLLM then has no budget as a share of the device.
        return 1.0
    return 1 - float(
        getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
    )


def state_views(spec: KVCacheSpec, pages: torch.Tensor) -> list[torch.Tensor]:
    """The bytes of each of a recurrent layer's states, as `[blocks, 1, 1, bytes]`."""
    if hasattr(spec, "split_states"):
        states = spec.split_states(pages)
        return [each.flatten(1).view(torch.uint8)[:, None, None] for each in states]
    views, offset, alignment = [], 0, getattr(spec, "state_alignment", 1)
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        views.append(pages.narrow(3, offset, size))
        offset += -(-size // alignment) * alignment
    return views


def refuses_external_kv(request: Request) -> bool:
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def rotary_modules() -> list[torch.nn.Module]:
    """All that vLLM has built in this process, a drafter's and a skipped vision tower's too."""
    from vllm.model_executor.layers import rotary_embedding

    return list(rotary_embedding._ROPE_DICT.values())


def routing_strategies() -> dict[str, Any]:
    """Those of vLLM's simulated router. 0.32 has no call that returns one."""
    from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
        RoutingSimulator,
    )

    return dict(RoutingSimulator._routing_strategies)


def kv_scales(attention: Any) -> list[float] | None:
    """A layer's own scales for keys and for values, read with no wait for the device."""
    if not hasattr(attention, "_k_scale_float"):
        return None
    return [attention._k_scale_float, attention._v_scale_float]


def engine_being_built() -> tuple[Any, Any]:
    """Its core and its scheduler, or None for each. No hook hands a connector either."""
    from vllm.v1.core.sched.interface import SchedulerInterface
    from vllm.v1.engine.core import EngineCore

    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    core, scheduler = (
        next((owner for owner in owners if isinstance(owner, kind)), None)
        for kind in (EngineCore, SchedulerInterface)
    )
    return core, scheduler


def add_own_request(core: Any, name: str, prompt: list[int], params: SamplingParams) -> Request:
    from vllm.v1.request import Request

    hasher = core.request_block_hasher
    request = Request(name, prompt, params, None, cache_salt=name, block_hasher=hasher)
    core.scheduler.add_request(request)
    return request


def after_each_step(scheduler: Any, then: Callable[[Any], None]) -> Callable[[], object]:
    """`then` gets the step's outputs before the front ends do. Returns what undoes this."""
    update = scheduler.update_from_output

    def updated(*args: Any, **kwargs: Any) -> Any:
        outputs = update(*args, **kwargs)
        then(outputs)
        return outputs

    scheduler.update_from_output = updated
    return lambda: delattr(scheduler, "update_from_output")


def limit_prefix_hits(manager: Any, longest_hit: Callable[[Request], int | None]) -> None:
    """A connector's answer can only add to a local hit, so the lookup itself must stop."""
    limit: int | None = None
    look_up = manager.get_computed_blocks_for_connector

    def limited(request: Request, *others: Any) -> Any:
        nonlocal limit
        limit = longest_hit(request)
        try:
            return look_up(request, *others)
        finally:
            limit = None

    def find_within(
        find: Callable[..., Any], hashes: Any, longest: int, *others: Any, **named: Any
    ) -> Any:
        return find(hashes, longest if limit is None else min(longest, limit), *others, **named)

    manager.get_computed_blocks_for_connector = limited
    for name in ("find_longest_cache_hit", "find_longest_cache_hit_per_group"):
        if hasattr(manager.coordinator, name):
            setattr(
                manager.coordinator, name, partial(find_within, getattr(manager.coordinator, name))
            )
