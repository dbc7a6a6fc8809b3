"""Every cache format with a codec: a group that has it, and vLLM's way to read it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from tests.support import groups as kv
from tests.support import readers
from tests.support.modules import Module, backend
from tests.support.rig import interface

# Half a step between the largest numbers of a type, as a share of a group's peak. Rounding a
# scale up adds an eighth of that for e4m3. A power of two can leave the peak at 3 of fp4's 6.
FP8_ERROR, NVFP4_ERROR, MXFP4_ERROR = 0.063, 0.2, 0.25


class Format(NamedTuple):
    cache_dtype: str
    group: Callable
    read: Callable
    error: float
    layouts: tuple = ("LBHNC", "LBNHC", "BLHNC")
    needs_triton: bool = False


def quantized(cache_dtype):
    dtype = torch.int8 if cache_dtype.startswith("int8") else torch.uint8
    return {"dtype": dtype, "kv_quant_mode": interface.get_kv_quant_mode(cache_dtype)}


def with_modules(group, name, **attributes):
    return group.changed(modules=[Module(backend(name), **attributes) for _ in group.specs])


def per_token_head(cache_dtype):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    group = kv.attention(head_size=32, **quantized(cache_dtype))
    return group.changed(specs=[TritonAttentionBackend.customize_spec(s) for s in group.specs])


def packed_mla(size, cache_dtype="fp8_ds_mla", **spec):
    spec |= {"cache_dtype_str": cache_dtype, "state_content_bytes": size}
    return kv.mla(**quantized(cache_dtype), **spec)


def deepseek_v4(size, cache_dtype="fp8_ds_mla", **spec):
    spec = {"head_size": 512, "model_version": "deepseek_v4", "tokens_per_state": 4} | spec
    return packed_mla(size, cache_dtype, alignment=576 if size == 584 else 512, **spec)


def indexer(size=132, **spec):
    return kv.mla(head_size=size, dtype=torch.uint8, **spec)


def nvfp4(name="FLASHINFER", fa2=False):
    group = kv.attention(
        head_size=128, num_head_slots=4, state_content_bytes=72, **quantized("nvfp4")
    )
    return with_modules(group, name, impl=SimpleNamespace(nvfp4_fa2=fa2))


def plain_fp8(cache_dtype, dtype, error):
    return Format(
        cache_dtype, lambda: kv.attention(**quantized(cache_dtype)), readers.elements(dtype), error
    )


def scaled_by_head(cache_dtype, dtype, error):
    read = readers.per_token_head(dtype)
    return Format(cache_dtype, lambda: per_token_head(cache_dtype), read, error)


def v4_record(size, cache_dtype, error):
    group = lambda: deepseek_v4(size, cache_dtype)  # noqa: E731
    return Format(cache_dtype, group, readers.deepseek_v4, error, ("BLHNC",), needs_triton=True)


BY_HEAD = ("LBHNC", "BLHNC")
FORMATS = {
    "fp16": Format(
        "auto", lambda: kv.attention(dtype=torch.float16), readers.elements(torch.float16), 0.001
    ),
    "mla": Format("auto", kv.mla, readers.elements(torch.bfloat16), 0.004),
    "fp8": plain_fp8("fp8", readers.FP8, FP8_ERROR),
    "fp8_e5m2": plain_fp8("fp8_e5m2", torch.float8_e5m2, 0.126),
    "int8_per_token_head": scaled_by_head("int8_per_token_head", torch.int8, 0.004),
    "fp8_per_token_head": scaled_by_head("fp8_per_token_head", readers.FP8, FP8_ERROR),
    "ds_mla": Format("fp8_ds_mla", lambda: packed_mla(656), readers.ds_mla, FP8_ERROR),
    "ds_mla_nope": Format(
        "fp8_ds_mla", lambda: packed_mla(528, head_size=512), readers.ds_mla, FP8_ERROR
    ),
    "ds_mla_v4": v4_record(584, "fp8_ds_mla", FP8_ERROR),
    "ds_mla_v41": v4_record(528, "fp8_ds_mla", FP8_ERROR),
    "nvfp4_ds_mla_v41": v4_record(288, "nvfp4_ds_mla", NVFP4_ERROR),
    "nvfp4_ds_mla": Format(
        "nvfp4_ds_mla", lambda: packed_mla(352, "nvfp4_ds_mla"), readers.nvfp4_ds_mla, NVFP4_ERROR
    ),
    "mxfp4_mla": Format(
        "auto", lambda: packed_mla(272, "mxfp4_mla", head_size=512), readers.mxfp4, MXFP4_ERROR
    ),
    "indexer": Format("fp8_ds_mla", indexer, readers.indexer, FP8_ERROR),
    "indexer_fp4": Format(
        "fp8_ds_mla", lambda: indexer(68), readers.fp4_indexer, MXFP4_ERROR, ("BLHNC",), True
    ),
    "nvfp4": Format(
        "nvfp4", lambda: nvfp4(fa2=True), readers.flashinfer_nvfp4(swizzled=False), NVFP4_ERROR
    ),
    "nvfp4_swizzled": Format(
        "nvfp4", nvfp4, readers.flashinfer_nvfp4(swizzled=True), NVFP4_ERROR, BY_HEAD
    ),
    "nvfp4_by_head": Format(
        "nvfp4", lambda: nvfp4("CUTLASS_MSA"), readers.minimax_nvfp4, NVFP4_ERROR, BY_HEAD
    ),
}


def case(name, *more):
    """Parameters that run only where the format's reader can."""
    marks = [pytest.mark.latest_only] if FORMATS[name].needs_triton else []
    return pytest.param(name, *more, marks=marks)
