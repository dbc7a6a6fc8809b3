"""Tells from a layer's spec how its page holds values."""

from typing import Any

import torch
from vllm.platforms import current_platform

from kvfill.core.cache.codec import Codec
from kvfill.plugins.inputs import LayerKind

# With these instruction sets the CPU backend keeps, for each head, K transposed and then V.
TRANSPOSING_ISAS = ("vec", "vec16")
INDEXER_RECORD = 128 + 4  # fp8 channels and their fp32 scale


def kind_of(spec: Any, backend: str | None) -> LayerKind:
    role = getattr(spec, "cache_role", None)
    if role == "indexer" or "INDEXER" in (backend or "") or _has_indexer_records(spec):
        return "indexer"
    return "attention" if spec.head_size_v else "mla"


def codec_of(spec: Any, cache_dtype: str, isa: str | None) -> Codec:
    """The codec, which is `opaque` unless it accounts for every byte of the page."""
    codec = _expected_codec(spec, getattr(spec, "cache_dtype_str", None) or cache_dtype, isa)
    head_bytes = spec.num_heads * spec.state_content_size_bytes
    if codec and sum(codec.record_bytes) * spec.num_kv_heads == head_bytes:
        return codec
    return opaque(head_bytes // spec.num_kv_heads)


def opaque(record_bytes: int) -> Codec:
    return Codec("opaque", torch.uint8, record_bytes)


def keeps_order(spec: Any, isa: str | None) -> bool:
    """Whether the codec knows where the backend looks for each channel of each token."""
    return spec.num_head_slots is None and (isa is None or isa in TRANSPOSING_ISAS)


def _expected_codec(spec: Any, cache_dtype: str, isa: str | None) -> Codec | None:
    fp8 = current_platform.fp8_dtype()
    sides = spec.head_size, spec.head_size_v
    mode = spec.kv_quant_mode.name
    if cache_dtype == "fp8_ds_mla" and spec.state_content_bytes == 656:
        return Codec("ds_mla", fp8, 512 + 64)
    if spec.state_content_bytes == 584 and getattr(spec, "model_version", None) == "deepseek_v4":
        return Codec("ds_mla_v4", fp8, 448 + 64)
    if _has_indexer_records(spec):
        return Codec("indexer", fp8, 128)
    if mode in ("INT8_PER_TOKEN_HEAD", "FP8_PER_TOKEN_HEAD"):
        # The backend looks for the value side at half the record.
        if spec.head_size != spec.head_size_v:
            return None
        return Codec("per_token_head", torch.int8 if mode.startswith("INT8") else fp8, *sides)
    if spec.dtype.is_floating_point:
        dtype = spec.dtype
    elif mode == "FP8_PER_TENSOR" and cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        dtype = torch.float8_e5m2 if cache_dtype == "fp8_e5m2" else fp8
    else:
        return None
    return Codec("keys_transposed" if isa in TRANSPOSING_ISAS else "plain", dtype, *sides)


def _has_indexer_records(spec: Any) -> bool:
    # DeepSeek V4's indexer declares no role; its record size is what gives it away.
    shape = spec.dtype, spec.num_kv_heads, spec.head_size, spec.head_size_v
    return shape == (torch.uint8, 1, INDEXER_RECORD, 0)
