"""KV groups made of vLLM's own specs, in whichever form the installed version has them."""

from dataclasses import dataclass, field, fields

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers

GROUPS_NAME_MANAGERS = not hasattr(interface, "KVCacheGroupSpec")
PLANS_WHOLE_MODEL = hasattr(interface.KVCacheConfig, "global_kv_cache_groups")


@dataclass
class GroupDef:
    manager: str
    specs: list
    params: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    kernel_block_size: int | None = None
    on_this_worker: bool = True
    modules: list = field(default_factory=list)  # none, or one for each spec

    @property
    def block_size(self):
        return self.specs[0].block_size

    def build(self, index):
        specs = {f"model.layers.{index}{i}.attn": spec for i, spec in enumerate(self.specs)}
        first = self.specs[0]
        if GROUPS_NAME_MANAGERS:
            of_all_stages = {} if PLANS_WHOLE_MODEL else {"unprojected_specs": tuple(self.specs)}
            return interface.KVCacheGroup(
                specs if self.on_this_worker else {},
                getattr(managers, f"{self.manager}Manager").config(**self.params),
                first.block_size,
                first.dcp_sharded,
                **of_all_stages,
                **self.options,
            )
        if len(set(self.specs)) > 1:
            first = interface.UniformTypeKVCacheSpecs(first.block_size, specs)
        names = list(specs) if self.on_this_worker else []
        return interface.KVCacheGroupSpec(names, first, **self.options)

    def changed(self, **changes):
        return GroupDef(**vars(self) | changes)


def attention(manager="FullAttention", layers=2, params=None, **spec):
    spec = {"block_size": 16, "num_kv_heads": 2, "head_size": 8, "dtype": torch.bfloat16} | spec
    if GROUPS_NAME_MANAGERS:
        return GroupDef(manager, [interface.AttentionSpec(**spec)] * layers, params or {})
    return GroupDef(
        manager, [getattr(interface, f"{manager}Spec")(**spec, **params or {})] * layers
    )


def window(size=32, **spec):
    return attention("SlidingWindow", params={"sliding_window": size}, **spec)


def ring(**spec):
    return attention("CircularBuffer", **spec)


def mla_spec(**spec):
    spec = {"block_size": 16, "num_kv_heads": 1, "head_size": 576, "dtype": torch.bfloat16} | spec
    return interface.MLAAttentionSpec(**spec)


def mla(layers=2, **spec):
    return GroupDef("FullAttention", [mla_spec(**spec)] * layers)


def mla_window(group, size=64):
    """The same latents in a sliding window."""
    if GROUPS_NAME_MANAGERS:
        return group.changed(manager="SlidingWindow", params={"sliding_window": size})
    kind = interface.SlidingWindowMLASpec
    shared = {each.name for each in fields(kind) if each.init} & vars(group.specs[0]).keys()
    spec = kind(
        **{name: getattr(group.specs[0], name) for name in shared} | {"sliding_window": size}
    )
    return GroupDef("SlidingWindow", [spec] * len(group.specs))


def mamba(layers=2, aligned=False, speculative=0, block_size=None, **spec):
    """A bf16 and an fp32 state, padded to the page of `attention()`."""
    spec = {
        "block_size": block_size or (16 if aligned else 1 << 18),
        "shapes": ((3, 10), (2, 4, 8)),
        "dtypes": (torch.bfloat16, torch.float32),
        "page_size_padded": 1024,
    } | spec
    if GROUPS_NAME_MANAGERS:
        params = {"enable_prefix_caching": aligned, "num_speculative_blocks": speculative}
        if hasattr(interface.MambaSpec, "state_alignment"):
            spec.setdefault("state_alignment", 16)
        return GroupDef("Mamba", [interface.MambaSpec(**spec)] * layers, params)
    spec |= {"mamba_cache_mode": "align" if aligned else "none"}
    return GroupDef(
        "Mamba", [interface.MambaSpec(num_speculative_blocks=speculative, **spec)] * layers
    )


def states_of(spec, tensor):
    """Each state as `[blocks, *shape]`, cut by the code that vLLM's own Mamba layers use."""
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    class Owner:
        state_alignment = getattr(spec, "state_alignment", 1)

        def get_state_shape(self):
            return spec.shapes

        def get_state_dtype(self):
            return spec.dtypes

    owner = Owner()
    MambaBase.bind_kv_cache(owner, tensor)
    return owner.kv_cache
