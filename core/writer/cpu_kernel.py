"""A single-pass page copy for CPUs, compiled by numba when this module is imported."""

import ctypes
import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from llvmlite.binding import ffi
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvfill.core.writer import table as t
from kvfill.core.writer.transfer import BankTransfer, Buffers, Targets, Transfer

LINE = 64
# Shorter runs that are off a cache line would be mostly head and tail.
MIN_UNALIGNED_STREAM = 1024
MIN_BYTES_PER_THREAD = 1 << 20
# Plain stores fetch the next page as they go. One larger than this would be out of the processor's
# cache again before its turn, so they look `NEAR` bytes ahead instead.
MAX_FETCHED_PAGE = 128 << 10
NEAR = 16 << 10
TRIAL_PAGES, TRIAL_PAGE_BYTES = 256, 64 << 10
# A trial is too small to make plain stores pay for their write-backs, so they must win by this.
PLAIN_MARGIN = 1.15

_I32, _I64 = ir.IntType(32), ir.IntType(64)

# As it starts, vLLM 0.32's CPU worker reads `vars()` of every module's globals, and dies on this
# proxy's answer. Without this, importing numba would break the process's next engine.
getattr(ffi.lib, "_fntab", {})["__dict__"] = {}


@intrinsic
def load(_: Any, address: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], _I64.as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def fetch_and_increment(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], _I64.as_pointer())
        return builder.atomic_rmw("add", counter, _I64(1), "monotonic")

    return types.int64(types.int64), emit


@intrinsic
def memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


def _emit_line_copy(builder: Any, target: Any, source: Any) -> Any:
    line = ir.VectorType(_I64, LINE // 8).as_pointer()
    value = builder.load(builder.inttoptr(source, line), align=1)
    return builder.store(value, builder.inttoptr(target, line), align=LINE)


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    """A non-temporal store, which does not first read the line that it replaces."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        store = _emit_line_copy(builder, *args)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def _store_line(_: Any, target: Any, source: Any, later_target: Any) -> Any:
    """A plain store, and a prefetch for a later one. A prefetch of any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # As a read of data into the second-level cache, which keeps the most lines in flight.
        later = builder.inttoptr(args[2], cgutils.voidptr_t)
        builder.call(prefetch, [later, _I32(0), _I32(2), _I32(1)])
        _emit_line_copy(builder, *args[:2])

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def _fence(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@numba.njit(inline="always")
def _copy_run(target: int, source: int, size: int, streams: int, ahead: int) -> None:
    if (target | size) & (LINE - 1):
        head = size if size < MIN_UNALIGNED_STREAM else -target & (LINE - 1)
        tail = (size - head) & (LINE - 1)
        memcpy(target, source, head)
        memcpy(target + size - tail, source + size - tail, tail)
        target, source, size = target + head, source + head, size - head - tail
    if streams:
        for at in range(0, size, LINE):
            _stream_line(target + at, source + at)
    else:
        for at in range(0, size, LINE):
            _store_line(target + at, source + at, target + at + ahead)


@numba.njit(inline="always")
def _source(job: int, word: int) -> int:
    if load(job, t.FACTOR):
        word = word * load(job, t.FACTOR) >> 32 & load(job, t.MASK)
    if load(job, t.GRANULE) > 1:
        word //= load(job, t.GRANULE)
    address: int = load(job, t.BANK) + word * load(job, t.STEP)
    return address


@numba.njit(inline="always")
def _copy_share(table: int, job: int, first: int, shares: int, streams: int) -> None:
    outer, inner, run = load(job, t.OUTER), load(job, t.INNER), load(job, t.RUN)
    outer_stride, outer_source = load(job, t.OUTER_STRIDE), load(job, t.OUTER_SOURCE_STRIDE)
    inner_stride, inner_source = load(job, t.INNER_STRIDE), load(job, t.INNER_SOURCE_STRIDE)
    pages, rows_at, row_stride = (
        load(job, t.PAGES),
        load(job, t.ROWS_AT),
        load(job, t.ROW_STRIDE),
    )
    for page in range(first, pages, shares):
        row = load(table, rows_at + page)
        target = load(job, t.ADDRESS) + row * row_stride
        ahead = NEAR
        if page + shares < pages and outer * inner * run <= MAX_FETCHED_PAGE:
            ahead = (load(table, rows_at + page + shares) - row) * row_stride
        source = _source(job, load(table, load(job, t.WORDS_AT) + page))
        for i in range(outer):
            for j in range(inner):
                _copy_run(
                    target + i * outer_stride + j * inner_stride,
                    source + i * outer_source + j * inner_source,
                    run,
                    streams,
                    ahead,
                )


@numba.cfunc(types.void(types.int64), error_model="numpy")
def _work(order: int) -> None:
    """Claim shares until none is left. `order` points at the next share and these four."""
    table, jobs, shares, streams = (
        load(order, 1),
        load(order, 2),
        load(order, 3),
        load(order, 4),
    )
    share = fetch_and_increment(order)
    while share < shares:
        for job in range(jobs):
            first = (share + job) % shares
            _copy_share(table, table + job * t.JOB_FIELDS * 8, first, shares, streams)
        share = fetch_and_increment(order)
    _fence()


# A CPU engine's threads are the OpenMP team that torch loaded, already bound to the right cores.
# Threads of our own would inherit the one core that the calling thread is bound to.
_run_on_team = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
if _run_on_team is not None:
    _run_on_team.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _run_on_team.restype = None


# Nothing watches numba compile.
starting_up = nullcontext


def write(transfers: Sequence[t.Copy]) -> None:
    threads = threads_for(sum(each.num_bytes for each in transfers))
    _launch(_table_of(transfers), threads, streaming_is_faster())


class Gatherer:
    """`write` for a GPU's worker, on threads of its own that sleep between calls.

    vLLM keeps such a worker off OpenMP's team, which spins after its work and cannot be used after
    a fork.
    """

    def __init__(self, threads: int) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads, "kvfill-gather")

    def __call__(self, transfers: Sequence[t.Copy]) -> None:
        shares = threads_for(sum(each.num_bytes for each in transfers), self._threads)
        table = _table_of(transfers)
        order = _order(table.entries.data_ptr(), table.jobs, shares, streaming_is_faster())
        others = [self._pool.submit(_claim_shares, order, table) for _ in range(shares - 1)]
        _claim_shares(order, table)
        for other in others:
            other.result()


def _claim_shares(order: ctypes.Array[ctypes.c_int64], table: t.Table) -> None:
    """The table is passed so that it outlives the call, during which ctypes releases the GIL."""
    _work.ctypes(ctypes.addressof(order))


def _table_of(transfers: Sequence[t.Copy]) -> t.Table:
    """With no bus in the way, reading a page once for many rows saves nothing."""
    return t.build_table(
        [each if isinstance(each, BankTransfer) else each.row_by_row() for each in transfers]
    )


def threads_for(num_bytes: int, most_threads: int | None = None) -> int:
    return max(1, min(most_threads or torch.get_num_threads(), num_bytes // MIN_BYTES_PER_THREAD))


def run_on_threads(work: Any, threads: int, *arguments: int) -> None:
    """Call a `cfunc` on each of the team's threads, with the address of an `_order`."""
    order = _order(*arguments)
    if threads > 1 and _run_on_team is not None:
        _run_on_team(work.address, ctypes.addressof(order), threads, 0)
    else:
        work.ctypes(ctypes.addressof(order))


def _order(*arguments: int) -> ctypes.Array[ctypes.c_int64]:
    """A counter by which threads claim their work, and then the arguments."""
    return (ctypes.c_int64 * (1 + len(arguments)))(0, *arguments)


@functools.cache
def streaming_is_faster() -> bool:
    """Which kind of store wins depends on the processor, so the first write tries both."""
    scratch = torch.zeros(TRIAL_PAGES, 1, 1, TRIAL_PAGE_BYTES, dtype=torch.uint8)
    page = Buffers([torch.ones(TRIAL_PAGE_BYTES, dtype=torch.uint8)])
    rows = np.arange(TRIAL_PAGES)[::-1]  # Backwards, so that no page runs into the next.
    zeros = np.zeros((1, TRIAL_PAGES), np.int64)
    table = t.build_table([Transfer(Targets([scratch]), rows, page, zeros, zeros)])

    def seconds(streams: bool) -> float:
        _launch(table, 1, True)  # This leaves the scratch memory out of every cache.
        started = time.perf_counter()
        _launch(table, 1, streams)
        return time.perf_counter() - started

    trials = [(seconds(True), seconds(False)) for _ in range(3)]
    streaming, plain = min(each for each, _ in trials), min(each for _, each in trials)
    return streaming < plain * PLAIN_MARGIN


def _launch(table: t.Table, threads: int, streams: bool) -> None:
    run_on_threads(_work, threads, table.entries.data_ptr(), table.jobs, threads, streams)
