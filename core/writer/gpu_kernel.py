"""A Triton kernel that writes a whole step in one launch, from a table of pointers."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import triton
import triton.language as tl

from kvfill.core.writer import table as t
from kvfill.core.writer.transfer import Transfer

NUM_WARPS = 8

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
_ROWS_AT = tl.constexpr(t.ROWS_AT)
_SOURCES_AT = tl.constexpr(t.SOURCES_AT)
_FIRST_TILE = tl.constexpr(t.FIRST_TILE)
_JOB_FIELDS = tl.constexpr(t.JOB_FIELDS)
_TILE_BYTES = tl.constexpr(t.TILE_BYTES)
_LANES = tl.constexpr(1024)


@triton.jit
def _copy_tile(
    job: tl.tensor,
    target: tl.tensor,
    source: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    word: tl.constexpr,
    words: tl.constexpr,
    unit: tl.constexpr,
) -> None:
    """Copy bytes `start` to `stop` of a page, `unit` bytes (`words` of type `word`) a lane."""
    # Positions inside a page fit 32 bits, which makes the divisions cheap. Addresses are 64-bit.
    run = tl.load(job + _RUN).to(tl.uint32)
    inner = tl.load(job + _INNER).to(tl.uint32)
    outer_stride = tl.load(job + _OUTER_STRIDE)
    inner_stride = tl.load(job + _INNER_STRIDE)
    outer_source = tl.load(job + _OUTER_SOURCE_STRIDE)
    inner_source = tl.load(job + _INNER_SOURCE_STRIDE)
    at = start
    while at < stop:
        position = (at + tl.arange(0, _LANES) * unit).to(tl.uint32)
        run_index = position // run
        within = (position - run_index * run).to(tl.int64)
        i = run_index // inner
        j = (run_index - i * inner).to(tl.int64)
        to = target + i.to(tl.int64) * outer_stride + j * inner_stride + within
        origin = source + i.to(tl.int64) * outer_source + j * inner_source + within
        lane_to = tl.multiple_of(to.to(tl.pointer_type(word)), unit)
        lane_origin = tl.multiple_of(origin.to(tl.pointer_type(word)), unit)
        columns = tl.arange(0, words)[None, :]
        live = (position < stop)[:, None]
        tl.store(lane_to[:, None] + columns, tl.load(lane_origin[:, None] + columns, live), live)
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

    row = tl.load(table + tl.load(job + _ROWS_AT) + page)
    target = tl.load(job + _ADDRESS) + row * tl.load(job + _ROW_STRIDE)
    source = tl.load(table + tl.load(job + _SOURCES_AT) + page)
    spans = target | source | run | tl.load(job + _OUTER_STRIDE) | tl.load(job + _INNER_STRIDE)
    if spans & 15 == 0:
        _copy_tile(job, target, source, start, stop, tl.int32, 4, 16)
    elif spans & 3 == 0:
        _copy_tile(job, target, source, start, stop, tl.int32, 1, 4)
    else:
        _copy_tile(job, target, source, start, stop, tl.int8, 1, 1)


def write(transfers: Sequence[Transfer]) -> None:
    device = transfers[0].targets.device
    on_gpu = device.type == "cuda"  # Triton's interpreter runs the kernel on host tensors.
    # Torch's pinned allocator hands a block out again once the copy from it has run, so the
    # table's memory is reused with no wait on the host.
    table = t.build_table(transfers, pinned=on_gpu)
    entries = table.entries.to(device, non_blocking=True)
    with torch.cuda.device(device) if on_gpu else nullcontext():
        copy_pages[(table.tiles,)](entries, table.jobs, num_warps=NUM_WARPS)
