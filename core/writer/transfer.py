"""What the writer is asked to do: copy pages from flat buffers into rows of strided tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.int64]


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
        runs = [PageRuns.of(view) for view in views]
        # Each of these has a row for each target.
        self.page_runs: Ints = np.array(runs, np.int64)
        self.page_bytes: Ints = np.array([[each.page_bytes] for each in runs], np.int64)
        self.strides: Ints = np.array([(v.data_ptr(), *v.stride()[:3]) for v in views], np.int64)
        self.num_rows = min(len(view) for view in views)
        self.row_bytes = int(self.page_bytes.sum())

    def __len__(self) -> int:
        return len(self.views)

    def check_rows(self, rows: Ints) -> None:
        if not all_below(rows, self.num_rows):
            raise IndexError(f"a row is outside the cache's {self.num_rows} rows")


class Place(IntEnum):
    """Where a buffer lies, as a GPU sees it."""

    DEVICE = 0
    PINNED = 1  # on the host, and read in place
    PAGEABLE = 2  # on the host, and staged


class Buffers:
    """Flat byte tensors, which hold source pages as dense `[heads, slots, bytes]`."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], places: Sequence[Place] | None = None
    ) -> None:
        self.tensors = tuple(tensors)
        for tensor in tensors:
            if tensor.dtype != torch.uint8 or tensor.ndim != 1 or not tensor.is_contiguous():
                raise ValueError("a buffer must be a dense 1-D uint8 tensor")
        if places is None:
            places = [Place.PAGEABLE if tensor.is_cpu else Place.DEVICE for tensor in tensors]
        self.places = tuple(places)
        self.is_pageable = np.array([place is Place.PAGEABLE for place in places])
        self.addresses: Ints = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
        self.sizes: Ints = np.array([len(tensor) for tensor in tensors], np.int64)
        placed = zip(tensors, places, strict=True)
        self._devices = {tensor.device for tensor, place in placed if place is Place.DEVICE}

    def check_pages(self, targets: Targets, which: Ints, offsets: Ints) -> None:
        """The kernels read through raw pointers, so nothing may reach them unchecked."""
        if self._devices - {targets.device}:
            raise ValueError("a buffer is on another device than its targets")
        if offsets.ndim != 2 or len(offsets) != len(targets):
            raise ValueError("there must be a row of offsets for each target")
        if not all_below(which, len(self.tensors)):
            raise IndexError("a page names a buffer that does not exist")
        if offsets.min() < 0 or (offsets > self.sizes[which] - targets.page_bytes).any():
            raise IndexError("a page lies outside its buffer")


@dataclass(frozen=True)
class Transfer:
    """Source page p of target t lies at byte `offsets[t, p]` of buffer `which[t, p]`.

    `which` has two axes, and need only broadcast. Row `rows[i]` gets source page i, or page
    `sources[i]`: a GPU then reads each page once, however many rows get it.
    """

    targets: Targets
    rows: Ints
    buffers: Buffers
    which: Ints
    offsets: Ints
    sources: Ints | None = None

    @property
    def num_bytes(self) -> int:
        return self.targets.row_bytes * len(self.rows)

    @property
    def num_entries(self) -> int:
        return len(self.rows) + self.offsets.size

    def check_bounds(self) -> None:
        self.targets.check_rows(self.rows)
        self.buffers.check_pages(self.targets, self.which, self.offsets)
        pages = self.offsets.shape[1]
        if len(self.rows) != (pages if self.sources is None else len(self.sources)):
            raise ValueError("there must be one source page for each row")
        if self.sources is not None and not all_below(self.sources, pages):
            raise IndexError("a row names a source page that does not exist")

    def with_pages(self, pages: Ints, buffers: Buffers, which: Ints, offsets: Ints) -> Self:
        """The part that reads these of the source pages, which now lie there."""
        if self.sources is None:
            rows, sources = self.rows[pages], None
        else:
            kept, sources = renumbered(self.sources, pages, self.offsets.shape[1])
            rows = self.rows[kept]
        return replace(
            self, rows=rows, buffers=buffers, which=which, offsets=offsets, sources=sources
        )

    def row_by_row(self) -> Self:
        """The same with a source page for each row."""
        if self.sources is None:
            return self
        which, offsets = columns_of(self.which, self.sources), self.offsets[:, self.sources]
        return replace(self, which=which, offsets=offsets, sources=None)


class Bank(NamedTuple):
    """One target's pages, on its device: pick p starts at byte `p // granule * step`.

    A pick is a row's word itself. With a `factor` it is `word * factor >> 32 & mask`, so that one
    word gives each target another page.
    """

    buffer: torch.Tensor
    step: int
    granule: int = 1
    factor: int = 0
    mask: int = 0


class Banks:
    """A bank for each target. All that is the same in every step is worked out and checked here."""

    def __init__(self, targets: Targets, banks: Sequence[Bank]) -> None:
        self.targets, self.banks = targets, tuple(banks)
        buffers = Buffers([bank.buffer for bank in banks], [Place.DEVICE] * len(banks))
        self.fields: Ints = np.array([(b.buffer.data_ptr(), *b[1:]) for b in banks], np.int64)
        _, steps, granules, factors, masks = self.fields.T[:, :, None]
        if min(steps.min(), granules.min()) < 1 or not all_below(masks, 1 << 32):
            raise ValueError("a bank's step and granule must be positive, and its mask 32 bits")
        self.is_hashed = bool(factors.all())
        buffers.check_pages(targets, np.arange(len(banks))[:, None], masks // granules * steps)
        pages = (buffers.sizes[:, None] - targets.page_bytes) // steps + 1
        self.num_picks: Ints = (pages * granules).ravel()


@dataclass(frozen=True)
class BankTransfer:
    """Row `rows[i]` of target t gets the page of its bank that `words[t, i]` picks.

    One row of words can serve every target, so the host does nothing for each layer and page.
    """

    banks: Banks
    rows: Ints
    words: Ints

    @property
    def targets(self) -> Targets:
        return self.banks.targets

    @property
    def num_bytes(self) -> int:
        return self.targets.row_bytes * len(self.rows)

    @property
    def num_entries(self) -> int:
        return len(self.rows) + self.words.size

    def check_bounds(self) -> None:
        self.targets.check_rows(self.rows)
        if self.words.shape not in ((1, len(self.rows)), (len(self.targets), len(self.rows))):
            raise ValueError("there must be one word for each row, or for each target and row")
        if self.banks.is_hashed:
            return  # Whatever its word, a pick is within the mask.
        if self.words.min() < 0 or (self.words.max(1) >= self.banks.num_picks).any():
            raise IndexError("a page lies outside its bank")


def all_below(indices: Ints, limit: int) -> bool:
    return bool(indices.min() >= 0 and indices.max() < limit)


def columns_of(which: Ints, pages: Ints) -> Ints:
    return which if which.shape[1] == 1 else which[:, pages]


def renumbered(sources: Ints, pages: Ints, num_pages: int) -> tuple[NDArray[np.bool_], Ints]:
    """Which of the sources are among these pages, and the place of each of those among them."""
    place = np.full(num_pages, -1)
    place[pages] = np.arange(len(pages))
    places = place[sources]
    return places >= 0, places[places >= 0]


def grouped(sources: Ints, num_pages: int) -> tuple[Ints, Ints]:
    """An order that puts each page's readers together, and where each page's start in it."""
    order = np.argsort(sources, kind="stable")
    return order, np.searchsorted(sources[order], np.arange(num_pages + 1))
