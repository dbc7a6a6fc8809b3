"""A Triton kernel that gathers tokens, rotates their keys and writes them, in one launch."""

import functools

import torch
import triton
import triton.language as tl

from kvfill.core.writer import moves as m
from kvfill.core.writer.gpu_kernel import launch

# A program reads so many slots of one head of one source page, and then writes each of its runs.
TILE_SLOTS = 16
COPIED_BYTES = 512  # of each slot at once
# Every element is loaded and stored as an integer of its size.
WORDS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32}

# A kernel can read only those globals that are constexpr.
_ROW = tl.constexpr(m.ROW)
_TARGET_SLOT = tl.constexpr(m.TARGET_SLOT)
_SOURCE_SLOT = tl.constexpr(m.SOURCE_SLOT)
_COUNT = tl.constexpr(m.COUNT)
_TURN = tl.constexpr(m.TURN)
_RUN_FIELDS = tl.constexpr(m.RUN_FIELDS)
_SOURCES = tl.constexpr(m.SOURCES)
_ADDRESSES_AT = tl.constexpr(m.ADDRESSES_AT)
_STARTS_AT = tl.constexpr(m.STARTS_AT)
_RUNS_AT = tl.constexpr(m.RUNS_AT)
_TURNS_AT = tl.constexpr(m.TURNS_AT)
_HEAD_FIELDS = tl.constexpr(m.HEAD_FIELDS)
_TARGET_FIELDS = tl.constexpr(m.TARGET_FIELDS)
_TILE_SLOTS = tl.constexpr(TILE_SLOTS)


@triton.jit
def _decode(words: tl.tensor, fraction_bits: tl.constexpr, bias: tl.constexpr) -> tl.tensor:
    """As float32. With its bias, a type is float32's leading bits."""
    bits: tl.constexpr = words.dtype.primitive_bitwidth
    wide = words.to(tl.uint32)
    if bias == 127:
        values = (wide << (32 - bits)).to(tl.float32, bitcast=True)
    else:
        size = wide & ((1 << (bits - 1)) - 1)
        normal = (size << (23 - fraction_bits)) + ((127 - bias) << 23)
        subnormal = size.to(tl.float32) * 2.0 ** (1 - bias - fraction_bits)
        plain = tl.where(size >> fraction_bits == 0, subnormal.to(tl.uint32, bitcast=True), normal)
        values = (plain | (wide >> (bits - 1) << 31)).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _encode(
    values: tl.tensor,
    word: tl.constexpr,
    fraction_bits: tl.constexpr,
    bias: tl.constexpr,
    largest: tl.constexpr,
    has_minus_zero: tl.constexpr,
) -> tl.tensor:
    """Clamped, and rounded to the nearest even."""
    bits: tl.constexpr = word.primitive_bitwidth
    if bits == 32:
        words = values.to(tl.uint32, bitcast=True)
    else:
        dropped: tl.constexpr = 23 - fraction_bits
        size = tl.minimum(tl.abs(values), largest)
        wide = size.to(tl.uint32, bitcast=True) - ((127 - bias) << 23)
        code = (wide + ((1 << (dropped - 1)) - 1) + ((wide >> dropped) & 1)) >> dropped
        if bias != 127:
            # Added to this, a subnormal is rounded into the sum's last bits.
            carrier: tl.constexpr = 24 - bias - fraction_bits
            summed = (size + 2.0**carrier).to(tl.uint32, bitcast=True) - ((127 + carrier) << 23)
            code = tl.where(size < 2.0 ** (1 - bias), summed, code)
        words = code | (values.to(tl.uint32, bitcast=True) >> 31 << (bits - 1))
        if not has_minus_zero:
            words = tl.where(code == 0, code, words)
    return words.to(word)


@triton.jit
def _records(addresses: tl.tensor, word: tl.constexpr, alignment: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(addresses.to(tl.pointer_type(word)), alignment)[:, None]


@triton.jit
def _destination(
    run: tl.tensor,
    target: tl.tensor,
    head: tl.tensor,
    slots: tl.tensor,
    word: tl.constexpr,
    alignment: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where a run puts each of these source slots, and whether it has that slot."""
    in_run = slots - tl.load(run + _SOURCE_SLOT)
    start = tl.load(target) + tl.load(run + _ROW) * tl.load(target + 1) + head * tl.load(target + 2)
    addresses = start + (tl.load(run + _TARGET_SLOT) + in_run) * tl.load(target + 3)
    wanted = (in_run >= 0) & (in_run < tl.load(run + _COUNT))
    return _records(addresses, word, alignment), wanted[:, None]


# Unspecialised, so that the compile at start-up is the only one.
@triton.jit(do_not_specialize=["table"])
def move_tokens(
    table: tl.tensor,
    heads: tl.constexpr,
    page_slots: tl.constexpr,
    elements: tl.constexpr,
    word: tl.constexpr,
    alignment: tl.constexpr,
    first: tl.constexpr,
    pairs: tl.constexpr,
    halves: tl.constexpr,
    pair_lanes: tl.constexpr,
    copy_lanes: tl.constexpr,
    turn_alignment: tl.constexpr,
    fraction_bits: tl.constexpr,
    bias: tl.constexpr,
    largest: tl.constexpr,
    has_minus_zero: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (page_slots + _TILE_SLOTS - 1) // _TILE_SLOTS
    head = tl.program_id(0) % heads
    slots = tl.program_id(0) // heads % tiles * _TILE_SLOTS + tl.arange(0, _TILE_SLOTS)
    page = tl.program_id(0) // (heads * tiles)
    layer = tl.program_id(1)

    target = table + _HEAD_FIELDS + layer * _TARGET_FIELDS
    addresses = table + tl.load(table + _ADDRESSES_AT) + layer * tl.load(table + _SOURCES)
    in_page = (head * page_slots + slots).to(tl.int64) * (elements * word.primitive_bitwidth // 8)
    source = _records(tl.load(addresses + page) + in_page, word, alignment)
    exists = (slots < page_slots)[:, None]
    runs = table + tl.load(table + _RUNS_AT)
    starts = table + tl.load(table + _STARTS_AT) + page
    first_run, stop_run = tl.load(starts), tl.load(starts + 1)

    # The elements before the rotary channels, and those after them.
    for side in tl.static_range(2):
        for at in tl.static_range(
            side * (first + 2 * pairs), first + side * (elements - first), copy_lanes
        ):
            columns = (at + tl.arange(0, copy_lanes))[None, :]
            inside = columns < first + side * (elements - first)
            data = tl.load(source + columns, exists & inside)
            index = first_run
            while index < stop_run:
                run = runs + index * _RUN_FIELDS
                to, wanted = _destination(run, target, head, slots, word, alignment)
                tl.store(to + columns, data, wanted & inside)
                index += 1

    if pairs > 0:
        pair = tl.arange(0, pair_lanes)[None, :]
        both = tl.arange(0, 2 * pair_lanes)[None, :]
        if halves:
            one = tl.load(source + first + pair, exists & (pair < pairs))
            other = tl.load(source + first + pairs + pair, exists & (pair < pairs))
        else:
            keys = tl.load(source + first + both, exists & (both < 2 * pairs))
            one, other = tl.split(tl.reshape(keys, (_TILE_SLOTS, pair_lanes, 2)))
        x, y = _decode(one, fraction_bits, bias), _decode(other, fraction_bits, bias)
        turns = (table + tl.load(table + _TURNS_AT)).to(tl.pointer_type(tl.float32))
        index = first_run
        while index < stop_run:
            run = runs + index * _RUN_FIELDS
            to, wanted = _destination(run, target, head, slots, word, alignment)
            turn = tl.multiple_of(turns + tl.load(run + _TURN) * (2 * pairs), turn_alignment)
            cos = tl.load(turn + pair, pair < pairs)
            sin = tl.load(turn + pairs + pair, pair < pairs)
            new_x = _encode(x * cos - y * sin, word, fraction_bits, bias, largest, has_minus_zero)
            new_y = _encode(y * cos + x * sin, word, fraction_bits, bias, largest, has_minus_zero)
            if halves:
                tl.store(to + first + pair, new_x, wanted & (pair < pairs))
                tl.store(to + first + pairs + pair, new_y, wanted & (pair < pairs))
            else:
                turned = tl.reshape(tl.join(new_x, new_y), (_TILE_SLOTS, 2 * pair_lanes))
                tl.store(to + first + both, turned, wanted & (both < 2 * pairs))
            index += 1


@functools.cache
def constants_for(layout: m.TokenLayout) -> dict[str, object]:
    if layout.transposed:
        raise NotImplementedError("only the CPU's attention keeps its keys transposed")
    size = layout.dtype.itemsize
    longest_copy = max(1, layout.first, layout.elements - layout.first - 2 * layout.pairs)
    return {
        "heads": layout.heads,
        "page_slots": layout.slots,
        "elements": layout.elements,
        "word": WORDS[size],
        "alignment": layout.alignment,
        "first": layout.first,
        "pairs": layout.pairs,
        "halves": layout.halves,
        "pair_lanes": triton.next_power_of_2(max(1, layout.pairs)),
        "copy_lanes": min(triton.next_power_of_2(longest_copy), COPIED_BYTES // size),
        "turn_alignment": 8 if layout.pairs % 2 else m.WIDEST,
        **m.SmallFloat.of(layout.dtype if layout.pairs else torch.float32)._asdict(),
    }


def move(moves: m.Moves) -> None:
    layout, device, (layers, pages) = moves.layout, moves.targets.device, moves.offsets.shape
    grid = pages * triton.cdiv(layout.slots, TILE_SLOTS) * layout.heads, layers
    launch(move_tokens[grid], device, moves.table(device), **constants_for(layout))
