"""The one description of a layer's page: for fills, for `Layer.encoding` and for recordings."""

import math
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, ConfigDict, Field

from kvfill.core.cache.codec import Codec, FormatName
from kvfill.core.cache.numbers import dtype_name
from kvfill.plugins.inputs import LayerKind

Count = Annotated[int, Field(gt=0, lt=1 << 31)]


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
        if self.kind != "state" and self.format != "nvfp4_by_token":
            pages = pages.transpose(1, 2)
        if self.format == "keys_transposed":
            keys, values = pages.split([self.key_channels, self.value_channels], dim=-1)
            pages = torch.cat([keys.mT.flatten(2), values.flatten(2)], dim=2)
        records = pages.reshape(len(pages), -1, codec.channels)
        return [plane.flatten(1) for plane in codec.encode(records)]

    def decode(self, raw: torch.Tensor) -> torch.Tensor:
        """Raw pages `[count, *page_shape]` as floats `[count, *shape]`."""
        codec, count = self.codec, len(raw)
        by_token = self.format == "nvfp4_by_token"
        slabs = (raw.transpose(1, 2) if by_token else raw).reshape(count, self._slabs, -1)
        records = slabs.shape[2] // sum(codec.record_bytes)
        planes = slabs.split([records * size for size in codec.record_bytes], dim=2)
        pages = codec.decode([plane.reshape(count, self._slabs * records, -1) for plane in planes])
        if self.kind == "state" or by_token:
            return pages.view(count, *self.shape)
        tokens, heads, channels = self.shape
        if self.format == "keys_transposed":
            sides = pages.view(count, heads, -1).tensor_split([tokens * self.key_channels], dim=2)
            keys, values = sides[0].unflatten(2, (-1, tokens)), sides[1].unflatten(2, (tokens, -1))
            pages = torch.cat([keys.mT, values], dim=-1)
        return pages.view(count, heads, tokens, channels).transpose(1, 2)

    @property
    def _slabs(self) -> int:
        """How many times a page runs through its planes."""
        return self.shape[1] if self.format == "nvfp4_by_head" else self.kernel_pages
