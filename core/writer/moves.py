"""The writer's other task: take tokens to other slots, and rotate their keys on the way.

A kernel works through the source pages. It reads each once, and writes it to every run of slots
that wants some of it, so a page in the host's memory crosses the bus once and needs no landing.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kvfill.core.writer import bus
from kvfill.core.writer.transfer import Buffers, Ints, Targets, all_below, grouped, renumbered

# The widest access that a kernel makes, in bytes.
WIDEST = 16
KEY_TYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
)

# A run: so many consecutive slots of a source page go to consecutive slots of a row.
ROW, TARGET_SLOT, SOURCE_SLOT, COUNT, TURN = range(5)
RUN_FIELDS = TURN + 1
# The table's head. After it come `Targets.strides`, and then the four arrays that it points at.
TARGETS, SOURCES, ADDRESSES_AT, STARTS_AT, RUNS_AT, TURNS_AT = range(6)
HEAD_FIELDS, TARGET_FIELDS = TURNS_AT + 1, 4


class TokenLayout(NamedTuple):
    """Pages `[heads, slots, elements]`, with `pairs` of rotary channels from element `first`.

    A kernel is compiled for each. It only copies the other elements, whatever they hold.
    """

    heads: int
    slots: int
    elements: int
    dtype: torch.dtype = torch.uint8
    first: int = 0
    pairs: int = 0
    halves: bool = True  # A pair is channels i and `pairs + i`, or else two neighbours.
    transposed: int = 0  # A head starts with so many channels as `[channels, slots]`.
    alignment: int = WIDEST  # of every record, in the sources and the targets

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return self.heads, self.slots, self.elements * self.dtype.itemsize

    def suits(self, targets: Targets) -> bool:
        record = self.page_shape[2]
        if any(view.shape[1:] != self.page_shape for view in targets.views):
            return False
        if self.first + 2 * self.pairs > (self.transposed or self.elements):
            return False
        if self.transposed > self.elements or (self.pairs and self.dtype not in KEY_TYPES):
            return False
        if self.transposed and (targets.strides[:, 3] != record).any():
            return False
        misplaced = record % self.alignment or (targets.strides % self.alignment).any()
        return not misplaced and self.alignment >= self.dtype.itemsize


class SmallFloat(NamedTuple):
    """A float type of 8 or 16 bits.

    Kernels convert it with integer arithmetic, since not every GPU has an instruction for it and
    numba has none.
    """

    fraction_bits: int
    bias: int
    largest: float
    has_minus_zero: bool  # In the others, those bits are NaN.

    @classmethod
    def of(cls, dtype: torch.dtype) -> "SmallFloat":
        limits = torch.finfo(dtype)
        fraction_bits, bias = -int(math.log2(limits.eps)), 1 - int(math.log2(limits.tiny))
        return cls(fraction_bits, bias, limits.max, dtype != torch.float8_e4m3fnuz)


@dataclass(frozen=True)
class Moves:
    """Run i reads source page `sources[i]`. The pages are placed as those of a `Transfer` are."""

    targets: Targets
    layout: TokenLayout
    buffers: Buffers
    which: Ints
    offsets: Ints
    sources: Ints
    runs: Ints  # [runs, RUN_FIELDS]
    turns: NDArray[np.float32]  # [turns, 2, pairs]: cosines, then sines

    @property
    def num_entries(self) -> int:
        return self.offsets.size + self.runs.size + self.turns.size // 2

    def check_bounds(self) -> None:
        layout, runs = self.layout, self.runs
        if not layout.suits(self.targets):
            raise ValueError("the targets do not have this layout")
        if runs.shape != (len(self.sources), RUN_FIELDS):
            raise ValueError("there must be one source page for each run")
        if self.turns.shape[1:] != (2, layout.pairs) or self.turns.dtype != np.float32:
            raise ValueError("a turn must have a cosine and a sine for each pair")
        self.targets.check_rows(runs[:, ROW])
        self.buffers.check_pages(self.targets, self.which, self.offsets)
        if ((self.buffers.addresses[self.which] + self.offsets) & (layout.alignment - 1)).any():
            raise ValueError(f"a source page is not aligned to {layout.alignment} bytes")
        if not all_below(self.sources, self.offsets.shape[1]):
            raise IndexError("a run names a source page that does not exist")
        if not all_below(runs[:, TURN], len(self.turns)):
            raise IndexError("a run names a turn that does not exist")
        ends = np.maximum(runs[:, TARGET_SLOT], runs[:, SOURCE_SLOT]) + runs[:, COUNT]
        if not all_below(runs[:, TARGET_SLOT:TURN], layout.slots + 1) or ends.max() > layout.slots:
            raise IndexError("a run reaches outside its page")

    def with_pages(self, pages: Ints, buffers: Buffers, which: Ints, offsets: Ints) -> Self:
        """The part that reads these of the source pages, which now lie there."""
        kept, sources = renumbered(self.sources, pages, self.offsets.shape[1])
        runs = self.runs[kept]
        used, runs[:, TURN] = np.unique(runs[:, TURN], return_inverse=True)
        placed = replace(self, buffers=buffers, which=which, offsets=offsets)
        return replace(placed, sources=sources, runs=runs, turns=self.turns[used])

    def table(self, device: torch.device) -> torch.Tensor:
        """All of it as one int64 array, in host memory that the device can read."""
        order, starts = grouped(self.sources, self.offsets.shape[1])
        addresses = self.buffers.addresses[self.which] + self.offsets
        parts = [self.targets.strides, addresses, starts, self.runs[order]]
        ends = np.cumsum([part.size for part in parts]) + HEAD_FIELDS
        turns_at = -(-ends[-1] // (WIDEST // 8)) * (WIDEST // 8)
        head = np.array([*self.offsets.shape, *ends[:-1], turns_at])
        memory = bus.host_bytes(int(turns_at) * 8 + self.turns.nbytes, device).view(torch.int64)
        entries = memory.numpy()
        np.concatenate([head, *parts], axis=None, out=entries[: ends[-1]])
        entries[turns_at:].view(np.float32)[:] = self.turns.ravel()
        return memory
