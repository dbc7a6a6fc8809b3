"""Tells from a layer's spec and module how its page holds values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from vllm.platforms import current_platform

from kvfill.core.cache.codec import Codec, FormatName
from kvfill.core.cache.numbers import E4M3, FP4
from kvfill.core.cache.page_format import TRANSPOSING_ISAS, LayerKind

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.v1.kv_cache_interface import AttentionSpec

# An indexer's spec counts a key's 128 channels and their scales as so many bytes of head size.
FP8_INDEXER_BYTES, FP4_INDEXER_BYTES = 128 + 4, 64 + 4
NEMOTRON_INDEXER = "NEMOTRON_SHORTCUT_SDSA_INDEXER"


@dataclass(frozen=True)
class AttentionFormats:
    """What decides the format of one attention layer's cache."""

    spec: AttentionSpec
    module: AttentionLayerBase | None
    engine_cache_dtype: str
    in_window_group: bool

    @property
    def backend(self) -> str | None:
        return None if self.module is None else str(self.module.get_attn_backend().get_name())

    @property
    def cpu_isa(self) -> str | None:
        return getattr(self.module, "isa", None)

    @property
    def kind(self) -> LayerKind:
        role = getattr(self.spec, "cache_role", None)
        if role == "indexer" or "INDEXER" in (self.backend or "") or self._indexer_codec():
            return "indexer"
        return "attention" if self.spec.head_size_v else "mla"

    def codec(self, view: torch.Tensor) -> Codec:
        """The codec, which is `opaque` unless it accounts for every byte of the page."""
        spec = self.spec
        codec = self._indexer_codec() or self._packed_mla_codec() or self._attention_codec(view)
        slot_bytes = spec.num_heads * spec.state_content_size_bytes
        if codec and sum(codec.record_bytes) * spec.num_kv_heads == slot_bytes:
            return codec
        return opaque(slot_bytes // spec.num_kv_heads)

    def element_dtype(self, stored: torch.dtype) -> torch.dtype | None:
        """What each element is, if the cache holds nothing but floats."""
        if stored.is_floating_point:
            return stored
        if stored == torch.uint8 and self._cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
            e5m2 = self._cache_dtype == "fp8_e5m2"
            is_fp8 = self.spec.kv_quant_mode.name == "FP8_PER_TENSOR"
            return (torch.float8_e5m2 if e5m2 else _platform_fp8()) if is_fp8 else None
        return None

    def keeps_order(self, codec: Codec) -> bool:
        """Whether the codec knows where the backend looks for each channel of each token."""
        if codec.format.startswith("indexer"):
            return not current_platform.is_rocm()  # Its kernels shuffle each plane in tiles.
        if codec.format.startswith("nvfp4"):
            return True
        return self.spec.num_head_slots is None and self.cpu_isa in (None, *TRANSPOSING_ISAS)

    @property
    def _cache_dtype(self) -> str:
        """The layer's own, since a drafter's can differ from the engine's."""
        return (
            getattr(self.spec, "cache_dtype_str", None)
            or getattr(self.module, "kv_cache_dtype", None)
            or self.engine_cache_dtype
        )

    def _indexer_codec(self) -> Codec | None:
        # DeepSeek V4's indexer declares no role; its record size is what gives it away.
        spec = self.spec
        if (spec.dtype, spec.num_kv_heads, spec.head_size_v) != (torch.uint8, 1, 0):
            return None
        if self.backend == NEMOTRON_INDEXER:
            codecs = Codec("indexer_nvfp4", FP4, 128), Codec("plain", torch.bfloat16, 128)
            return next((each for each in codecs if sum(each.record_bytes) == spec.head_size), None)
        if spec.head_size == FP8_INDEXER_BYTES:
            return Codec("indexer", _platform_fp8(), 128)
        return Codec("indexer_fp4", FP4, 128) if spec.head_size == FP4_INDEXER_BYTES else None

    def _packed_mla_codec(self) -> Codec | None:
        fp8, size = _platform_fp8(), self.spec.state_content_bytes
        if getattr(self.spec, "model_version", None) == "deepseek_v4":
            # Only the window cache follows the platform. The compressor writes OCP on MI300 too.
            fp8 = fp8 if self.in_window_group else E4M3
            return {
                584: Codec("ds_mla_v4", fp8, 448 + 64),
                528: Codec("ds_mla_v41", fp8, 512),
                288: Codec("nvfp4_ds_mla_v41", FP4, 512),
            }.get(size)
        if self._cache_dtype == "mxfp4_mla":
            return Codec("mxfp4_mla", FP4, self.spec.head_size)
        return {
            ("fp8_ds_mla", 656): Codec("ds_mla", fp8, 512 + 64),
            ("fp8_ds_mla", 528): Codec("ds_mla_nope", fp8, 512),
            ("nvfp4_ds_mla", 352): Codec("nvfp4_ds_mla", FP4, 512 + 64),
        }.get((self._cache_dtype, size))

    def _attention_codec(self, view: torch.Tensor) -> Codec | None:
        spec = self.spec
        sides, mode = (spec.head_size, spec.head_size_v), spec.kv_quant_mode.name
        if mode == "NVFP4":
            name = self._nvfp4_format(view)
            return Codec(name, FP4, *sides) if name else None
        if mode in ("INT8_PER_TOKEN_HEAD", "FP8_PER_TOKEN_HEAD"):
            dtype = torch.int8 if mode.startswith("INT8") else _platform_fp8()
            # The backend looks for the value side at half the record.
            return Codec("per_token_head", dtype, *sides) if sides[0] == sides[1] else None
        if element := self.element_dtype(spec.dtype):
            transposed = self.cpu_isa in TRANSPOSING_ISAS
            return Codec("keys_transposed" if transposed else "plain", element, *sides)
        return None

    def _nvfp4_format(self, view: torch.Tensor) -> FormatName | None:
        if current_platform.is_rocm():
            return None  # Under the same spec, its kernels lay a page out in a way of their own.
        # FlashInfer's FA2 kernels read V's scales in order, and all the others swizzled.
        linear = getattr(getattr(self.module, "impl", None), "nvfp4_fa2", False)
        # A page with one slot for both sides is in either order at once.
        if view.shape[1] > 1 and view[0].transpose(0, 1).is_contiguous():
            return "nvfp4_by_token" if linear else None
        if not view[0].is_contiguous():
            return None
        # MiniMax M3's MSA backends, whose specs do not say so on every version.
        by_head = self.backend in ("MINIMAX_M3_SPARSE", "CUTLASS_MSA", "TRITON_MSA")
        if by_head or getattr(self.spec, "kv_head_major_slots", False):
            return "nvfp4_by_head"
        return "nvfp4" if linear else "nvfp4_swizzled"


def opaque(record_bytes: int) -> Codec:
    return Codec("opaque", torch.uint8, record_bytes)


def _platform_fp8() -> torch.dtype:
    dtype: torch.dtype = current_platform.fp8_dtype()
    return dtype
