"""The one description of a layer's page: for fills, for `Layer.encoding` and for recordings."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field

from kvfill.core.cache.codec import Codec, FormatName
from kvfill.core.cache.numbers import dtype_name

LayerKind = Literal["attention", "mla", "indexer", "state", "ring"]
Count = Annotated[int, Field(gt=0, lt=1 << 31)]
# With these instruction sets the CPU backend keeps, for each head, K transposed and then V.
TRANSPOSING_ISAS = ("vec", "vec16")
# These keep a format's bytes in one order. Which of them vLLM takes can depend on a rank's heads.
# Others may shuffle a page with no sign of it in their spec, as some of ROCm's do.
COMMON_ORDER_BACKENDS = frozenset(
    {"FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"}
    | {"CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TOKENSPEED_MLA"}
    | {"TRITON_MLA", "FLASH_ATTN_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE_FA4", "FLASHMLA_SPARSE"}
    | {"FLASHINFER_MLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM90", "FLASHINFER_MLA_SPARSE_SM120"}
)
# What a layer's description says of its bytes only once there is a codec for them.
CODEC_FIELDS = {"shape", "dtype", "format", "key_channels", "value_channels", "keeps_order"}


class PageFormat(BaseModel):
    """A raw page means the same wherever its format is equal."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    kind: LayerKind
    shape: list[Count]  # of its values: tokens, heads and channels, or a state's own
    page_shape: Annotated[list[Count], Field(min_length=3, max_length=3)]  # heads, slots, bytes
    kernel_block_size: Count | None = None
    dtype: str
    format: FormatName
    key_channels: Count
    value_channels: int
    scales: list[float] | None = None  # the layer's own, for keys and for values
    backend: str | None = None
    cpu_isa: str | None = None
    tokens_per_page: Count | None = None  # None where a request has one page at any length
    # In a packed layout a page can be several of the kernel's, each with its own planes.
    kernel_pages: Count = 1
    kernel_page_padding: int = 0  # bytes after each in the cache, which a raw page leaves out
    keeps_order: bool = True  # whether the backend puts channels and tokens where the format does

    @classmethod
    def of(cls, codec: Codec, **fields: Any) -> Self:
        return cls(
            dtype=dtype_name(codec.dtype),
            format=codec.format,
            key_channels=codec.key_channels,
            value_channels=codec.value_channels,
            **fields,
        )

    @property
    def codec(self) -> Codec:
        dtype = getattr(torch, self.dtype)
        return Codec(self.format, dtype, self.key_channels, self.value_channels)

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape)

    @property
    def has_known_order(self) -> bool:
        """Whether each token's and each head's bytes can be told apart."""
        # Format 1 has no `keeps_order`, but shows separate slots and other instruction sets.
        by_head = self.format.startswith("nvfp4") or self.page_shape[0] == self.shape[1]
        known = self.format != "opaque" and self.cpu_isa in (None, *TRANSPOSING_ISAS)
        return self.keeps_order and by_head and known

    @property
    def has_common_order(self) -> bool:
        """Whether the other fields tell what its bytes mean, without the backend's name."""
        return self.backend in COMMON_ORDER_BACKENDS and self.has_known_order

    @property
    def has_movable_tokens(self) -> bool:
        """Whether a token's bytes can be taken to another slot."""
        span = self.tokens_per_page
        return span is not None and self.has_known_order and span % self.shape[0] == 0

    @property
    def tokens_per_slot(self) -> int:
        """Above 1 in a compressed cache, and where context parallel spreads tokens over ranks."""
        return max(1, (self.tokens_per_page or 1) // self.shape[0])

    def pages_for(self, prompt_tokens: int) -> int:
        """A prompt's last token is decoded, so no page holds it."""
        return -(-(prompt_tokens - 1) // self.tokens_per_page) if self.tokens_per_page else 1

    def bytes_for(self, prompt_tokens: int) -> int:
        return self.pages_for(prompt_tokens) * self.page_bytes

    def planes(self, view: torch.Tensor) -> list[torch.Tensor]:
        """A cache's byte view, cut where the format keeps scales apart from their data."""
        record_bytes = self.codec.record_bytes
        if len(record_bytes) == 1:
            return [view]
        size = self.page_bytes // self._slabs
        slab_stride = view.stride(1) * view.shape[1] // self._slabs
        slabs = view.as_strided(
            (len(view), self._slabs, 1, size), (view.stride(0), slab_stride, size, 1)
        )
        return list(slabs.split([size // sum(record_bytes) * n for n in record_bytes], dim=3))

    def encode(self, pages: torch.Tensor) -> list[torch.Tensor]:
        """Floats `[count, *shape]` as each plane's bytes, `[count, bytes]`."""
        codec = self.codec
        if self.kind == "state":
            return codec.encode(pages.flatten(1))
        by_token = self.format == "nvfp4_by_token"
        planes = codec.encode(pages if by_token else pages.transpose(1, 2))
        if self.format == "keys_transposed":
            planes = [self._transpose_keys(planes[0], to_page=True)]
        return [plane.flatten(1) for plane in planes]

    def decode(self, raw: torch.Tensor) -> torch.Tensor:
        """Raw pages `[count, *page_shape]` as floats `[count, *shape]`."""
        if self.kind == "state":
            return self.codec.decode([raw.flatten(1)]).view(len(raw), *self.shape)
        values = self.codec.decode(self.records(raw)).transpose(0, 1)
        return torch.unflatten(values, 0, (len(raw), -1))

    def records(self, raw: torch.Tensor) -> list[torch.Tensor]:
        """Raw pages as each plane's records, `[heads, slots of all the pages, bytes]`."""
        count, (slots, heads, _), sizes = len(raw), self.shape, self.codec.record_bytes
        by_token = self.format == "nvfp4_by_token"
        slabs = (raw.transpose(1, 2) if by_token else raw).reshape(count, self._slabs, -1)
        if self.format == "keys_transposed":
            slabs = self._transpose_keys(slabs, to_page=False).view(count, 1, -1)
        planes = slabs.split([slots * heads // self._slabs * size for size in sizes], dim=2)
        if by_token:
            return [plane.reshape(count * slots, heads, -1).transpose(0, 1) for plane in planes]
        return [p.reshape(count, heads, slots, -1).transpose(0, 1).flatten(1, 2) for p in planes]

    def pages_of(self, records: Sequence[torch.Tensor]) -> torch.Tensor:
        """The reverse of `records`."""
        slots, (head_slots, _, size) = self.shape[0], self.page_shape
        by_token = self.format == "nvfp4_by_token"
        order = (1, 2, 0, 3) if by_token else (1, 0, 2, 3)
        planes = [plane.unflatten(1, (-1, slots)).permute(order) for plane in records]
        raw = torch.cat([plane.reshape(len(plane), self._slabs, -1) for plane in planes], dim=2)
        if self.format == "keys_transposed":
            raw = self._transpose_keys(raw, to_page=True)
        if by_token:
            return raw.view(len(raw), slots, head_slots, size).transpose(1, 2)
        return raw.view(len(raw), *self.page_shape)

    def _transpose_keys(self, raw: torch.Tensor, to_page: bool) -> torch.Tensor:
        """Between a head's K and V one after the other, and a record of both for each token."""
        slots, heads, channels = self.shape
        elements = raw.reshape(len(raw), heads, slots * channels, -1)
        if to_page:
            sides = elements.unflatten(2, (slots, channels)).tensor_split([self.key_channels], 3)
            return torch.cat([sides[0].transpose(2, 3).flatten(2), sides[1].flatten(2)], dim=2)
        keys, values = elements.tensor_split([slots * self.key_channels], dim=2)
        keys = keys.unflatten(2, (-1, slots)).transpose(2, 3)
        return torch.cat([keys, values.unflatten(2, (slots, -1))], dim=3)

    @property
    def _slabs(self) -> int:
        """How many times a page runs through its planes."""
        return self.shape[1] if self.format == "nvfp4_by_head" else self.kernel_pages
