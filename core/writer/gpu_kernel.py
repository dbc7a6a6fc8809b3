"""A Triton kernel that writes all the pages of a step in one launch, from a table of pointers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl

from kvfill.core.writer import table as t

# On an H200, 8 were a seventh slower on pages of 12 KiB, and quicker on none.
NUM_WARPS = 4

# A kernel can read only those globals that are constexpr.
_ADDRESS = tl.constexpr(t.ADDRESS)
_ROW_STRIDE = tl.constexpr(t.ROW_STRIDE)
_OUTER = tl.constexpr(t.OUTER)
_OUTER_STRIDE = tl.constexpr(t.OUTER_STRIDE)
_OUTER_SOURCE_STRIDE = tl.constexpr(t.OUTER_SOURCE_STRIDE)
_INNER = tl.constexpr(t.INNER)
_INNER_STRIDE = tl.constexpr(t.INNER_STRIDE)
_INNER_SOURCE_STRIDE = tl.constexpr(t.INNER_SOURCE_STRIDE)
_RUN = tl.constexpr(t.RUN)
_BANK = tl.constexpr(t.BANK)
_STEP = tl.constexpr(t.STEP)
_GRANULE = tl.constexpr(t.GRANULE)
_FACTOR = tl.constexpr(t.FACTOR)
_MASK = tl.constexpr(t.MASK)
_ROWS_AT = tl.constexpr(t.ROWS_AT)
_STARTS_AT = tl.constexpr(t.STARTS_AT)
_WORDS_AT = tl.constexpr(t.WORDS_AT)
_FIRST_TILE = tl.constexpr(t.FIRST_TILE)
_JOB_FIELDS = tl.constexpr(t.JOB_FIELDS)
_TILE_BYTES = tl.constexpr(t.TILE_BYTES)
_LANES = tl.constexpr(1024)


@triton.jit
def _copy_tile(
    job: tl.tensor,
    rows: tl.tensor,
    num_rows: tl.tensor,
    source: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    word: tl.constexpr,
    words: tl.constexpr,
    unit: tl.constexpr,
) -> None:
    """Copy bytes `start` to `stop` of a page to each row, `words` of type `word` a lane."""
    # Positions inside a page fit 32 bits, which makes the divisions cheap. Addresses are 64-bit.
    run = tl.load(job + _RUN).to(tl.uint32)
    inner = tl.load(job + _INNER).to(tl.uint32)
    outer_stride = tl.load(job + _OUTER_STRIDE)
    inner_stride = tl.load(job + _INNER_STRIDE)
    outer_source = tl.load(job + _OUTER_SOURCE_STRIDE)
    inner_source = tl.load(job + _INNER_SOURCE_STRIDE)
    address = tl.load(job + _ADDRESS)
    row_stride = tl.load(job + _ROW_STRIDE)
    at = start
    while at < stop:
        position = (at + tl.arange(0, _LANES) * unit).to(tl.uint32)
        run_index = position // run
        within = (position - run_index * run).to(tl.int64)
        i = run_index // inner
        j = (run_index - i * inner).to(tl.int64)
        to = address + i.to(tl.int64) * outer_stride + j * inner_stride + within
        origin = source + i.to(tl.int64) * outer_source + j * inner_source + within
        lane_origin = tl.multiple_of(origin.to(tl.pointer_type(word)), unit)
        columns = tl.arange(0, words)[None, :]
        live = (position < stop)[:, None]
        data = tl.load(lane_origin[:, None] + columns, live)
        row = num_rows * 0
        while row < num_rows:
            in_row = to + tl.load(rows + row) * row_stride
            lane_to = tl.multiple_of(in_row.to(tl.pointer_type(word)), unit)
            tl.store(lane_to[:, None] + columns, data, live)
            row += 1
        at += _LANES * unit


# Unspecialised, so that the compile at start-up is the only one.
@triton.jit(do_not_specialize=["table", "jobs"])
def copy_pages(table: tl.tensor, jobs: tl.tensor) -> None:
    tile = tl.program_id(0)
    low = jobs * 0
    high = jobs
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _JOB_FIELDS + _FIRST_TILE) <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    job = table + low * _JOB_FIELDS

    run = tl.load(job + _RUN)
    page_bytes = (tl.load(job + _OUTER) * tl.load(job + _INNER) * run).to(tl.int32)
    tiles_per_page = (page_bytes + _TILE_BYTES - 1) // _TILE_BYTES
    tile_in_job = (tile - tl.load(job + _FIRST_TILE)).to(tl.int32)
    page = tile_in_job // tiles_per_page
    start = (tile_in_job - page * tiles_per_page) * _TILE_BYTES
    stop = tl.minimum(start + _TILE_BYTES, page_bytes)

    first_row = page
    num_rows = page * 0 + 1
    starts_at = tl.load(job + _STARTS_AT)
    if starts_at != 0:
        first_row = tl.load(table + starts_at + page).to(tl.int32)
        num_rows = tl.load(table + starts_at + page + 1).to(tl.int32) - first_row
    rows = table + tl.load(job + _ROWS_AT) + first_row

    pick = tl.load(table + tl.load(job + _WORDS_AT) + page)
    factor = tl.load(job + _FACTOR)
    granule = tl.load(job + _GRANULE)
    pick = tl.where(factor != 0, (pick * factor >> 32) & tl.load(job + _MASK), pick)
    if granule > 1:
        pick = pick // granule
    source = tl.load(job + _BANK) + pick * tl.load(job + _STEP)

    spans = source | run | tl.load(job + _ADDRESS) | tl.load(job + _ROW_STRIDE)
    spans = spans | tl.load(job + _OUTER_STRIDE) | tl.load(job + _INNER_STRIDE)
    if spans & 15 == 0:
        _copy_tile(job, rows, num_rows, source, start, stop, tl.int32, 4, 16)
    elif spans & 3 == 0:
        _copy_tile(job, rows, num_rows, source, start, stop, tl.int32, 1, 4)
    else:
        _copy_tile(job, rows, num_rows, source, start, stop, tl.int8, 1, 1)


def write(transfers: Sequence[t.Copy]) -> None:
    device = transfers[0].targets.device
    table = t.build_table(transfers, device)
    launch(copy_pages[(table.tiles,)], device, table.entries, table.jobs)


def launch(
    kernel: Any, device: torch.device, table: torch.Tensor, *arguments: int, **constants: object
) -> None:
    """On the device's current stream. Triton's interpreter runs a kernel on host tensors."""
    # Torch's pinned allocator hands a block out again once the copy from it has run, so the
    # table's memory is reused with no wait on the host.
    entries = table.to(device, non_blocking=True)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel(entries, *arguments, **constants, num_warps=NUM_WARPS)


@contextmanager
def starting_up() -> Iterator[None]:
    """Keeps a compile from vLLM's JIT monitor, which would take it for one during inference.

    The monitor is Triton's hook, and can be armed before the connector exists.
    """
    knobs = triton.knobs.runtime
    hook, knobs.jit_post_compile_hook = knobs.jit_post_compile_hook, None
    try:
        yield
    finally:
        knobs.jit_post_compile_hook = hook
