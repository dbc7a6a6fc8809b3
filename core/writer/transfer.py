"""What the writer is asked to do: copy pages from flat buffers into rows of strided tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


class PageRuns(NamedTuple):
    """A page as `outer * inner` runs of contiguous bytes, in the order of its own memory."""

    address: int
    row_stride: int
    outer: int
    outer_stride: int
    outer_source_stride: int
    inner: int
    inner_stride: int
    inner_source_stride: int
    run: int

    @classmethod
    def of(cls, view: torch.Tensor) -> "PageRuns":
        _, heads, slots, run = view.shape
        axes = [(heads, view.stride(1), slots * run), (slots, view.stride(2), run)]
        axes = sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[1])
        while axes and axes[-1][1:] == (run, run):
            run *= axes.pop()[0]
        outer, inner = [(1, 0, 0)] * (2 - len(axes)) + axes
        return cls(view.data_ptr(), view.stride(0), *outer, *inner, run)

    @property
    def page_bytes(self) -> int:
        return self.outer * self.inner * self.run


class Targets:
    """Byte views `[rows, heads, slots, bytes]` on one device that are written at the same rows."""

    def __init__(self, views: Sequence[torch.Tensor]) -> None:
        self.views = tuple(views)
        self.device = views[0].device
        for view in views:
            if view.dtype != torch.uint8 or view.ndim != 4 or view.stride(3) != 1:
                raise ValueError("a target must be a 4-D uint8 view whose last axis is dense")
            if view.device != self.device:
                raise ValueError("targets must share a device")
        self.page_runs = tuple(PageRuns.of(view) for view in views)
        self.num_rows = min(len(view) for view in views)
        self.page_bytes = torch.tensor([[runs.page_bytes] for runs in self.page_runs])
        self.row_bytes = sum(runs.page_bytes for runs in self.page_runs)


class Buffers:
    """Flat byte tensors on one device, which hold source pages as dense `[heads, slots, bytes]`."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tuple(tensors)
        self.device = tensors[0].device
        for tensor in tensors:
            if tensor.dtype != torch.uint8 or tensor.ndim != 1 or not tensor.is_contiguous():
                raise ValueError("a buffer must be a dense 1-D uint8 tensor")
            if tensor.device != self.device:
                raise ValueError("buffers must share a device")
        self.addresses = torch.tensor([tensor.data_ptr() for tensor in tensors])
        self.sizes = torch.tensor([len(tensor) for tensor in tensors])


@dataclass(frozen=True)
class Transfer:
    """Row `rows[p]` of target t gets the page at byte `offsets[t, p]` of buffer `which[t, p]`.

    The three are int64 tensors on the host, and `which` need only broadcast to `offsets`.
    """

    targets: Targets
    rows: torch.Tensor
    buffers: Buffers
    which: torch.Tensor
    offsets: torch.Tensor

    @property
    def num_bytes(self) -> int:
        return self.targets.row_bytes * len(self.rows)

    def check_bounds(self) -> None:
        """The kernels write through raw pointers, so nothing may reach them unchecked."""
        if self.offsets.shape != (len(self.targets.views), len(self.rows)):
            raise ValueError("there must be one offset for each target and row")
        if not _all_below(self.rows, self.targets.num_rows):
            raise IndexError(f"a row is outside the cache's {self.targets.num_rows} rows")
        if not _all_below(self.which, len(self.buffers.tensors)):
            raise IndexError("a page names a buffer that does not exist")
        last_start = self.buffers.sizes[self.which] - self.targets.page_bytes
        if int(self.offsets.min()) < 0 or bool((self.offsets > last_start).any()):
            raise IndexError("a page lies outside its buffer")


def _all_below(indices: torch.Tensor, limit: int) -> bool:
    lowest, highest = torch.aminmax(indices)
    return int(lowest) >= 0 and int(highest) < limit
