"""Reads pages as vLLM does: by its own code, or by its source where only a CUDA kernel reads them.

Each takes a layer's `[pages, heads, slots, content]` and some rows, and gives floats
`[rows, heads, tokens, channels]`. None shares code with kvfill's codecs.
"""

import ast
import dataclasses
import inspect
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import vllm
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
    break_fp4_bytes,
    dequantize_to_dtype,
)
from vllm.utils.torch_utils import nvfp4_split_data_scale
from vllm.v1 import kv_cache_interface

FP8 = torch.float8_e4m3fn


def needs_triton_kernels():
    if not (torch.cuda.is_available() or find_spec("vllm_interpreted")):
        pytest.skip("only a GPU or the interpreted engine runs the kernel that reads this format")


def elements(dtype):
    return lambda layer, rows: layer[rows].view(dtype).float()


def per_token_head(dtype):
    def read(layer, rows):
        from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

        # vLLM's own code finds the scales. Older versions also reset them, hence the backup.
        backup = layer.clone()
        impl = object.__new__(TritonAttentionImpl)
        impl._set_kv_ptr_range = False
        impl._ensure_scale_caches(layer)
        layer.copy_(backup)
        sides = zip(layer.chunk(2, -1), (impl._k_scale_cache, impl._v_scale_cache), strict=True)
        return torch.cat(
            [side[..., :-4].view(dtype).float() * scale.mT[..., None] for side, scale in sides], -1
        )[rows]

    return read


def ds_mla(layer, rows):
    """flashmla_sparse.py: 512 fp8, a float32 scale for each 128, and any bfloat16 rotary part."""
    pages = layer[rows]
    scales = pages[..., 512:528].view(torch.float32).repeat_interleave(128, -1)
    rotary = pages[..., 528:].view(torch.bfloat16).float()
    return torch.cat([pages[..., :512].view(FP8).float() * scales, rotary], -1)


def deepseek_v4(layer, rows, use_fnuz=False):
    """Any of the V4 and V4.1 records, by the Triton kernel that gathers them for a prefill."""
    from vllm.models.deepseek_v41.common.ops.cache_utils import dequantize_and_gather_k_cache_triton

    needs_triton_kernels()
    slots = layer.shape[2]
    out = torch.empty(1, len(rows) * slots, 512, dtype=torch.bfloat16)
    lengths, table = torch.tensor([out.shape[1]]).int(), torch.tensor([rows]).int()
    cache = layer.squeeze(1)
    dequantize_and_gather_k_cache_triton(out, cache, lengths, None, table, slots, 0, use_fnuz)
    return out.float().view(len(rows), 1, slots, 512)


def indexer(layer, rows):
    """indexer_k_quant_and_cache: every token's 128 fp8, then every token's float32 scale."""
    slots, pages = layer.shape[2], layer[rows].flatten(1)
    keys = pages[:, : slots * 128].view(FP8).float().view(len(rows), 1, slots, 128)
    return keys * pages[:, slots * 128 :].view(torch.float32)[:, None, :, None]


def fp4_indexer(layer, rows):
    from vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache import (
        copy_pipeline_cache_rows,
    )

    needs_triton_kernels()
    slots = (torch.tensor(rows)[:, None] * layer.shape[2] + torch.arange(layer.shape[2])).flatten()
    records = torch.empty(len(slots), 68, dtype=torch.uint8)
    copy_pipeline_cache_rows(layer.squeeze(1), records, slots, slots, 1, scatter=False)
    return mxfp4(records.view(len(rows), 1, -1, 68), slice(None))


def mxfp4(layer, rows):
    """A row's e2m1 pairs, and then an exponent for each 32 values."""
    data, exponents = layer[rows].tensor_split([layer.shape[-1] * 16 // 17], dim=-1)
    values = break_fp4_bytes(data.flatten(0, 2), torch.float32).view(*data.shape[:3], -1)
    return values * exponents.view(torch.float8_e8m0fnu).float().repeat_interleave(32, -1)


def nvfp4_ds_mla(layer, rows):
    """flashmla_sparse.py: the scale of block s is at byte 8 * (s & 3) + (s >> 2) of the last 32."""
    pages = layer[rows]
    scales = pages[..., [320 + 8 * (s & 3) + (s >> 2) for s in range(32)]]
    latent = dequantize_nvfp4(pages[..., :256], scales)
    return torch.cat([latent, pages[..., 256:320].view(FP8).float()], -1)


def flashinfer_nvfp4(swizzled):
    def read(layer, rows):
        views = _flashinfer_views()
        sizes = layer.shape[1] // 2, layer.shape[3] * 16 // 9  # KV heads, and a head's channels
        data, scales, order = views(layer, *sizes[: len(inspect.signature(views).parameters) - 1])
        sides = [part.view(torch.uint8)[rows] for part in (*data, *scales)]
        return nvfp4_sides(
            *(side if order == "HND" else side.transpose(1, 2) for side in sides), swizzled
        )

    return read


def minimax_nvfp4(layer, rows):
    """msa_cutlass_sparse_decode.py: slot 2h is head h's K data and scales, and 2h + 1 its V."""
    heads = []
    for slots in layer.split(2, dim=1):
        (keys, key_scales), (values, value_scales) = map(nvfp4_split_data_scale, slots.split(1, 1))
        parts = [part.view(torch.uint8)[rows] for part in (keys, values, key_scales, value_scales)]
        heads.append(nvfp4_sides(*parts, swizzled=True))
    return torch.cat(heads, dim=1)


def nvfp4_sides(keys, values, key_scales, value_scales, swizzled):
    if swizzled:  # nvfp4_kv_cache_kernels.cu: swizzle_scale_offset
        tokens, count = value_scales.shape[2:]
        t, s = torch.arange(tokens)[:, None], torch.arange(count)
        value_scales = value_scales[
            :, :, t // 4 * 4 + s // (count // 4), s % (count // 4) * 4 + t % 4
        ]
    sides = dequantize_nvfp4(keys, key_scales), dequantize_nvfp4(values, value_scales)
    return torch.cat(sides, dim=-1)


def dequantize_nvfp4(data, scales):
    flat = data.flatten(0, 2).contiguous(), scales.flatten(0, 2).contiguous()
    values = dequantize_to_dtype(*flat, torch.tensor(1.0), torch.float32, swizzle=False)
    return values.view(*data.shape[:3], -1)


def _flashinfer_views():
    names = vars(kv_cache_interface) | {"fields": dataclasses.fields, "_KVPair": tuple}
    names |= {"nvfp4_split_data_scale": nvfp4_split_data_scale}
    wanted = "_nvfp4_kv_views", "NVFP4AttentionSpec"
    return vllms_own("v1/attention/backends/flashinfer.py", wanted, names)["_nvfp4_kv_views"]


def vllms_own(file, wanted, names=None):
    """Some definitions of a file that only a GPU's libraries let one import."""
    path = Path(vllm.__file__).parent / file
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if _name_of(node) in wanted]
    names = {"torch": torch, **(names or {})}
    exec(compile(tree, path, "exec"), names)
    return names


def _name_of(node):
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else vars(node).get("name")
