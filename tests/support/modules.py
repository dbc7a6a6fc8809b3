"""Layers for the rig's caches, bound to their views as a model runner binds them."""

import inspect

import torch
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.worker import utils


class Module:
    """The attributes of an attention layer, with no weights behind them."""

    def __init__(self, backend, **attributes):
        vars(self).update(attributes, get_attn_backend=lambda: backend)

    def bind_kv_cache(self, cache):
        self.kv_cache = cache.squeeze(1)


def backend(name, kernel_block_size=None):
    class Named(AttentionBackend):
        get_name = staticmethod(lambda: name)
        if kernel_block_size:
            get_supported_kernel_block_sizes = staticmethod(lambda spec=None: [kernel_block_size])

    return Named


def customized(spec, backend):
    """The spec with the alignment that lets a packed block hold whole kernel pages."""
    arguments = len(inspect.signature(utils.customize_attention_spec).parameters)
    return utils.customize_attention_spec(*(backend, spec, "layer")[:arguments])


def bind(config, group, names, caches):
    """Returns each layer's `AttentionGroup`, which maps blocks to what its kernel reads."""
    context, mappings = config.compilation_config.static_forward_context, []
    for name, spec, module in zip(names, group.specs, group.modules, strict=True):
        context[name] = module
        mapping = utils.AttentionGroup(module.get_attn_backend(), [name], spec, 0)
        size = utils.select_common_block_size(spec.block_size, [mapping.backend], [spec])
        if size != spec.block_size:
            mapping.kernel_block_size = size
            mapping.kernel_block_offsets = torch.arange(spec.block_size // size, dtype=torch.int32)
            mapping.kernel_block_table = torch.zeros(1, 1, 1 << 12, dtype=torch.int32)
        module.bind_kv_cache(utils.map_kv_caches_to_kernel_blocks(caches, [mapping])[name])
        mappings.append(mapping)
    return mappings
