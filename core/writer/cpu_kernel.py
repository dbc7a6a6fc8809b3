"""A single-pass page copy for CPUs, compiled by numba when this module is imported."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numba
import torch
from llvmlite import ir
from llvmlite.binding import ffi
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvfill.core.writer import table as t
from kvfill.core.writer.transfer import Transfer

LINE = 64
# Shorter runs that are off a cache line would be mostly head and tail.
MIN_UNALIGNED_STREAM = 1024
MIN_BYTES_PER_THREAD = 1 << 20

_I64 = ir.IntType(64)

# As it starts, vLLM 0.32's CPU worker reads `vars()` of every module's globals, and dies on this
# proxy's answer. Without this, importing numba would break the process's next engine.
getattr(ffi.lib, "_fntab", {})["__dict__"] = {}


@intrinsic
def _load(_: Any, address: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], _I64.as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _fetch_and_increment(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], _I64.as_pointer())
        return builder.atomic_rmw("add", counter, _I64(1), "monotonic")

    return types.int64(types.int64), emit


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    """A non-temporal store, which does not first read the line that it replaces."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(_I64, LINE // 8).as_pointer()
        value = builder.load(builder.inttoptr(args[1], line), align=1)
        store = builder.store(value, builder.inttoptr(args[0], line), align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def _fence(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@numba.njit(inline="always")
def _copy_run(target: int, source: int, size: int) -> None:
    if (target | size) & (LINE - 1):
        head = size if size < MIN_UNALIGNED_STREAM else -target & (LINE - 1)
        tail = (size - head) & (LINE - 1)
        _memcpy(target, source, head)
        _memcpy(target + size - tail, source + size - tail, tail)
        target, source, size = target + head, source + head, size - head - tail
    for at in range(0, size, LINE):
        _stream_line(target + at, source + at)


@numba.njit(inline="always")
def _copy_share(table: int, job: int, first: int, shares: int) -> None:
    outer, inner, run = _load(job, t.OUTER), _load(job, t.INNER), _load(job, t.RUN)
    outer_stride, outer_source = _load(job, t.OUTER_STRIDE), _load(job, t.OUTER_SOURCE_STRIDE)
    inner_stride, inner_source = _load(job, t.INNER_STRIDE), _load(job, t.INNER_SOURCE_STRIDE)
    for page in range(first, _load(job, t.PAGES), shares):
        row = _load(table, _load(job, t.ROWS_AT) + page)
        target = _load(job, t.ADDRESS) + row * _load(job, t.ROW_STRIDE)
        source = _load(table, _load(job, t.SOURCES_AT) + page)
        for i in range(outer):
            for j in range(inner):
                _copy_run(
                    target + i * outer_stride + j * inner_stride,
                    source + i * outer_source + j * inner_source,
                    run,
                )


@numba.cfunc(types.void(types.int64), error_model="numpy")
def _work(order: int) -> None:
    """Claim shares until none is left. `order` points at (next share, table, jobs, shares)."""
    table, jobs, shares = _load(order, 1), _load(order, 2), _load(order, 3)
    share = _fetch_and_increment(order)
    while share < shares:
        for job in range(jobs):
            _copy_share(table, table + job * t.JOB_FIELDS * 8, (share + job) % shares, shares)
        share = _fetch_and_increment(order)
    _fence()


# The engine's threads are the OpenMP team that torch loaded, already bound to the right cores.
# Threads of our own would inherit the one core that the calling thread is bound to.
_run_on_team = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
if _run_on_team is not None:
    _run_on_team.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _run_on_team.restype = None


def write(transfers: Sequence[Transfer]) -> None:
    table = t.build_table(transfers)
    num_bytes = sum(transfer.num_bytes for transfer in transfers)
    threads = max(1, min(torch.get_num_threads(), num_bytes // MIN_BYTES_PER_THREAD))
    order = (ctypes.c_int64 * 4)(0, table.entries.data_ptr(), table.jobs, threads)
    if threads > 1 and _run_on_team is not None:
        _run_on_team(_work.address, ctypes.addressof(order), threads, 0)
    else:
        _work.ctypes(ctypes.addressof(order))
