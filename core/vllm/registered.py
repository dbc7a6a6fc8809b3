"""Turns what vLLM registered for one layer into byte views and their page formats."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvfill.core.cache.codec import Codec
from kvfill.core.cache.page_format import PageFormat
from kvfill.core.cache.resolver import CacheLayer, Group, Paging
from kvfill.core.vllm import compat
from kvfill.core.vllm.formats import AttentionFormats, opaque
from kvfill.errors import KVFillError


@dataclass(frozen=True)
class _Layer:
    name: str
    group: Group
    formats: AttentionFormats
    shard: int
    replica_of: int | None

    def _committed(self, tensor: torch.Tensor, split: int) -> torch.Tensor:
        """The bytes of the scheduler's blocks. Any further pages may not be mapped."""
        return tensor[: self.group.num_blocks * split].view(torch.uint8)

    def _page_format(self, codec: Codec, split: int, **fields: Any) -> PageFormat:
        if codec.dtype.itemsize == 1 and (scales := compat.kv_scales(self.formats.module)):
            fields["scales"] = scales
        if self.group.is_positional:
            kernel_pages = split * fields.get("kernel_pages", 1)
            fields["kernel_block_size"] = self.group.block_size // kernel_pages
            fields["tokens_per_page"] = self.group.block_span // split
        return PageFormat.of(
            codec, backend=self.formats.backend, cpu_isa=self.formats.cpu_isa, **fields
        )

    def _state(
        self, index: int, shape: Sequence[int], dtype: torch.dtype, view: torch.Tensor
    ) -> CacheLayer:
        floats = Codec("plain", dtype, math.prod(shape))
        codec = floats if dtype.is_floating_point else opaque(view[0].numel())
        page_format = self._page_format(
            codec, 1, kind="state", shape=list(shape), page_shape=list(view.shape[1:])
        )
        return CacheLayer(
            f"{self.name}.state{index}", page_format, view, self.shard, self.replica_of
        )


@dataclass(frozen=True)
class StatePages(_Layer):
    """A recurrent layer's states, one after another in each block."""

    tensor: torch.Tensor

    @property
    def paging(self) -> Paging:
        return Paging(len(self.tensor), self.tensor.shape[2], 1)

    def layers(self, split: int) -> Iterator[CacheLayer]:
        spec, view = self.formats.spec, self._committed(self.tensor, split)
        states = zip(spec.shapes, spec.dtypes, compat.state_views(spec, view), strict=True)
        for index, (shape, dtype, state) in enumerate(states):
            yield self._state(index, shape, dtype, state)


@dataclass(frozen=True)
class AttentionPages(_Layer):
    """vLLM's own `[pages, heads, slots, content]`."""

    tensor: torch.Tensor

    @property
    def paging(self) -> Paging:
        return Paging(len(self.tensor), self.tensor.shape[2], self.formats.spec.num_states)

    def layers(self, split: int) -> Iterator[CacheLayer]:
        view = self._committed(self.tensor, split)
        kind, codec = self.formats.kind, self.formats.codec(view)
        if self.group.kind == "ring":
            # It can hold integer positions among its floats.
            kind, codec = "ring", opaque(sum(codec.record_bytes))
        shape = [view.shape[2], self.formats.spec.num_kv_heads, codec.channels]
        fields: dict[str, Any] = {"kind": kind, "shape": shape, "page_shape": list(view.shape[1:])}
        if (kernel_view := self._as_kernel_pages(view)) is not None:
            view = kernel_view
            fields["kernel_pages"] = view.shape[1]
            fields["kernel_page_padding"] = view.stride(1) - view[0, 0].numel()
        fields["keeps_order"] = self.formats.keeps_order(codec)
        page_format = self._page_format(codec, split, **fields)
        yield CacheLayer(self.name, page_format, view, self.shard, self.replica_of)

    def _as_kernel_pages(self, view: torch.Tensor) -> torch.Tensor | None:
        """`[pages, kernel pages, slots, bytes]`, if the layer's kernel reads smaller pages.

        In a packed layout a connector gets whole blocks, whatever the kernel's page. The view
        that vLLM bound to the layer is the one that its kernel reads.
        """
        bound = getattr(self.formats.module, "kv_cache", None)
        num_pages, heads, slots, size = view.shape
        if not isinstance(bound, torch.Tensor) or heads != 1 or bound.ndim < 3:
            return None
        kernel_slots, stride = bound.shape[-2], bound.stride(0) * bound.element_size()
        if bound.data_ptr() != view.data_ptr() or stride >= view.stride(0):
            return None
        if kernel_slots == slots or slots % kernel_slots or bound[0].nbytes != kernel_slots * size:
            return None
        shape = num_pages, slots // kernel_slots, kernel_slots, size
        return view.as_strided(shape, (view.stride(0), stride, size, 1))


@dataclass(frozen=True)
class SeparateTensors(_Layer):
    """Keys and values, or each state, in a tensor of their own, as out-of-tree platforms keep them.

    Each is indexed by page. Nothing tells the order inside a page.
    """

    tensors: Sequence[torch.Tensor]

    @property
    def paging(self) -> Paging:
        num_pages = min(len(tensor) for tensor in self.tensors)
        if not self.group.is_positional:
            return Paging(num_pages, 1, 1)
        page_bytes = sum(tensor[0].nbytes for tensor in self.tensors)
        split = self.formats.spec.real_page_size_bytes // page_bytes
        return Paging(num_pages, 1, max(1, min(split, num_pages // self.group.num_blocks)))

    def layers(self, split: int) -> Iterator[CacheLayer]:
        for index, tensor in enumerate(self.tensors):
            view = self._committed(self._with_four_axes(tensor), split)
            if self.group.kind == "state":
                yield self._state(index, tensor.shape[1:] or [1], tensor.dtype, view)
                continue
            numel, tokens = tensor[0].numel(), self.group.block_size // split
            tokens = 1 if numel % tokens else tokens
            kind, dtype = self.formats.kind, self.formats.element_dtype(tensor.dtype)
            if self.group.kind == "ring":
                kind, dtype = "ring", None
            page_bytes = view[0].numel()
            codec = (
                Codec("plain", dtype, numel // tokens) if dtype else opaque(page_bytes // tokens)
            )
            page_format = self._page_format(
                codec,
                split,
                kind=kind,
                shape=[tokens, 1, codec.channels],
                page_shape=list(view.shape[1:]),
                keeps_order=False,
            )
            name = f"{self.name}.part{index}"
            yield CacheLayer(name, page_format, view, self.shard, self.replica_of)

    def _with_four_axes(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor[0].is_contiguous():
            return tensor.view(len(tensor), 1, 1, -1)
        if tensor.ndim not in (3, 4) or tensor.stride(-1) != 1:
            raise KVFillError(
                f"cannot write the pages of {self.name}: a tensor of shape {list(tensor.shape)} "
                f"has strides {list(tensor.stride())}"
            )
        return tensor if tensor.ndim == 4 else tensor.unsqueeze(1)


Registered = StatePages | AttentionPages | SeparateTensors
