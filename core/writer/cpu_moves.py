"""The CPU's kernel for moving tokens and rotating their keys, compiled for each layout."""

import functools
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvfill.core.writer import moves as m
from kvfill.core.writer.cpu_kernel import (
    fetch_and_increment,
    load,
    memcpy,
    run_on_threads,
    threads_for,
)

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()


class _KeyVectors:
    """Emits LLVM's instructions for one side of all the pairs of a key, as one vector."""

    def __init__(self, builder: Any, layout: m.TokenLayout) -> None:
        self._builder, self._lanes = builder, layout.pairs
        self._bits, self._number = 8 * layout.dtype.itemsize, m.SmallFloat.of(layout.dtype)
        self._words, self._ints, self._floats = (
            ir.VectorType(kind, layout.pairs) for kind in (ir.IntType(self._bits), _I32, _F32)
        )
        channel = layout.dtype.itemsize * (layout.slots if layout.transposed else 1)
        self._stride = channel if layout.halves else 2 * channel
        first = layout.first * channel
        self.sides = first, first + (layout.pairs * channel if layout.halves else channel)

    def load_turn(self, address: Any, side: int) -> Any:
        pointer = self._pointer(address, side * self._lanes * 4, self._floats)
        return self._builder.load(pointer, align=1)

    def load(self, address: Any, side: int) -> Any:
        b = self._builder
        if self._stride * 8 == self._bits:
            return self._decode(b.load(self._pointer(address, side, self._words), align=1))
        words = self._words(ir.Undefined)
        for lane in range(self._lanes):
            pointer = self._pointer(address, side + lane * self._stride, self._words.element)
            words = b.insert_element(words, b.load(pointer, align=1), _I32(lane))
        return self._decode(words)

    def store(self, values: Any, address: Any, side: int) -> None:
        b, words = self._builder, self._encode(values)
        if self._stride * 8 == self._bits:
            b.store(words, self._pointer(address, side, self._words), align=1)
            return
        for lane in range(self._lanes):
            pointer = self._pointer(address, side + lane * self._stride, self._words.element)
            b.store(b.extract_element(words, _I32(lane)), pointer, align=1)

    def _decode(self, words: Any) -> Any:
        b, each, bits = self._builder, self._each, self._bits
        fraction_bits, bias, *_ = self._number
        wide = b.zext(words, self._ints)
        if bias == 127:  # Such a type is float32's leading bits.
            return b.bitcast(b.shl(wide, each(32 - bits)), self._floats)
        size = b.and_(wide, each((1 << (bits - 1)) - 1))
        normal = b.add(b.shl(size, each(23 - fraction_bits)), each((127 - bias) << 23))
        subnormal = b.fmul(b.sitofp(size, self._floats), each(2.0 ** (1 - bias - fraction_bits)))
        is_subnormal = b.icmp_signed("<", size, each(1 << fraction_bits))
        plain = b.select(is_subnormal, b.bitcast(subnormal, self._ints), normal)
        return b.bitcast(b.or_(plain, b.shl(b.lshr(wide, each(bits - 1)), each(31))), self._floats)

    def _encode(self, values: Any) -> Any:
        """Clamped, and rounded to the nearest even."""
        b, each, bits = self._builder, self._each, self._bits
        fraction_bits, bias, largest, has_minus_zero = self._number
        raw, dropped = b.bitcast(values, self._ints), 23 - fraction_bits
        if bits == 32:
            return raw
        size = b.bitcast(b.and_(raw, each((1 << 31) - 1)), self._floats)
        size = b.select(b.fcmp_ordered("<", size, each(largest)), size, each(largest))
        wide = b.sub(b.bitcast(size, self._ints), each((127 - bias) << 23))
        half = b.add(each((1 << (dropped - 1)) - 1), b.and_(b.lshr(wide, each(dropped)), each(1)))
        code = b.lshr(b.add(wide, half), each(dropped))
        if bias != 127:
            # Added to this, a subnormal is rounded into the sum's last bits.
            carrier = 24 - bias - fraction_bits
            summed = b.bitcast(b.fadd(size, each(2.0**carrier)), self._ints)
            is_subnormal = b.fcmp_ordered("<", size, each(2.0 ** (1 - bias)))
            code = b.select(is_subnormal, b.sub(summed, each((127 + carrier) << 23)), code)
        words = b.or_(code, b.shl(b.lshr(raw, each(31)), each(bits - 1)))
        if not has_minus_zero:
            words = b.select(b.icmp_signed("==", code, each(0)), code, words)
        return b.trunc(words, self._words)

    def _each(self, number: float) -> Any:
        return (self._ints if isinstance(number, int) else self._floats)([number] * self._lanes)

    def _pointer(self, address: Any, offset: int, kind: Any) -> Any:
        return self._builder.inttoptr(self._builder.add(address, _I64(offset)), kind.as_pointer())


def _rotation_for(layout: m.TokenLayout) -> Any:
    @intrinsic
    def rotate(_: Any, target: Any, source: Any, turn: Any) -> Any:
        """One key, from the addresses of its first channel."""

        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            if not layout.pairs:
                return
            vectors = _KeyVectors(b, layout)
            x, y = (vectors.load(args[1], side) for side in vectors.sides)
            cos, sin = (vectors.load_turn(args[2], side) for side in (0, 1))
            vectors.store(b.fsub(b.fmul(x, cos), b.fmul(y, sin)), args[0], vectors.sides[0])
            vectors.store(b.fadd(b.fmul(y, cos), b.fmul(x, sin)), args[0], vectors.sides[1])

        return types.void(types.int64, types.int64, types.int64), emit

    return rotate


def _head_mover_for(layout: m.TokenLayout) -> Any:
    rotate, size, slots = _rotation_for(layout), layout.dtype.itemsize, layout.slots
    first, stop, keys = layout.first, layout.first + 2 * layout.pairs, layout.transposed
    record = layout.page_shape[2]

    def by_token(target: int, stride: int, source: int, run: int, turn: int) -> None:
        for slot in range(load(run, m.COUNT)):
            to = target + (load(run, m.TARGET_SLOT) + slot) * stride
            origin = source + (load(run, m.SOURCE_SLOT) + slot) * record
            memcpy(to, origin, first * size)
            rotate(to, origin, turn)
            memcpy(to + stop * size, origin + stop * size, record - stop * size)

    def keys_by_channel(target: int, stride: int, source: int, run: int, turn: int) -> None:
        to, origin, count = load(run, m.TARGET_SLOT), load(run, m.SOURCE_SLOT), load(run, m.COUNT)
        for channel in range(keys):
            if channel < first or channel >= stop:
                at = channel * slots
                memcpy(target + (at + to) * size, source + (at + origin) * size, count * size)
        for slot in range(count):
            rotate(target + (to + slot) * size, source + (origin + slot) * size, turn)
        values, rest = keys * slots * size, record - keys * size
        memcpy(target + values + to * rest, source + values + origin * rest, count * rest)

    return numba.njit(inline="always")(keys_by_channel if keys else by_token)


@functools.cache
def _compiled(layout: m.TokenLayout) -> Any:
    move_head, heads, turn_bytes = _head_mover_for(layout), layout.heads, 8 * layout.pairs
    head_bytes = layout.slots * layout.page_shape[2]

    @numba.cfunc(types.void(types.int64), error_model="numpy")
    def work(order: int) -> None:
        """Claim one target's source page after another. `order` has the next, and the table."""
        table = load(order, 1)
        pages, runs = load(table, m.SOURCES), table + 8 * load(table, m.RUNS_AT)
        starts, turns = table + 8 * load(table, m.STARTS_AT), table + 8 * load(table, m.TURNS_AT)
        item = fetch_and_increment(order)
        while item < load(table, m.TARGETS) * pages:
            target = table + 8 * (m.HEAD_FIELDS + item // pages * m.TARGET_FIELDS)
            source = load(table, load(table, m.ADDRESSES_AT) + item)
            for index in range(load(starts, item % pages), load(starts, item % pages + 1)):
                run = runs + 8 * m.RUN_FIELDS * index
                page = load(target, 0) + load(run, m.ROW) * load(target, 1)
                turn = turns + load(run, m.TURN) * turn_bytes
                for head in range(heads):
                    to = page + head * load(target, 2)
                    move_head(to, load(target, 3), source + head * head_bytes, run, turn)
            item = fetch_and_increment(order)

    return work


def move(moves: m.Moves) -> None:
    slot_bytes = moves.targets.row_bytes // moves.layout.slots
    threads = threads_for(int(moves.runs[:, m.COUNT].sum()) * slot_bytes)
    table = moves.table(torch.device("cpu"))
    run_on_threads(_compiled(moves.layout), threads, table.data_ptr())
