"""A whole trace as arrays, so that millions of requests take little memory."""

import struct
import zlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.errors import KVFillError
from kvfill.measure.inputs.files import PromptFile
from kvfill.measure.inputs.records import Entry
from kvfill.text import counted

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
UNKNOWN = -1
# Of the blocks that `hash_ids` name, where a file does not say. The first is Mooncake's.
BLOCK_SIZES = (512, 16, 64, 256, 128, 32, 8, 4, 2, 1)
REQUEST = np.dtype(
    [
        ("prompt_len", np.int64),  # its whole context on arrival
        ("output_len", np.int64),
        ("time", np.float64),  # in seconds; NaN if the file gives none
        ("delay", np.float64),  # NaN unless it comes this long after its session's previous turn
        ("session", np.int64),  # A request that has none is a session by itself.
        ("scope", np.int64),  # Equal block IDs mean equal tokens only within one.
        ("first_id", np.int64),  # where its block IDs begin
        ("num_ids", np.int64),
        ("continues", np.bool_),  # Its prompt begins with that of its session's previous turn.
    ]
)
ROW = struct.Struct("=qqddqqqq?")  # the same, for one request at a time


@dataclass(frozen=True)
class Trace:
    name: str
    requests: NDArray[np.void]  # of REQUEST
    block_ids: NDArray[np.uint32]
    block_size: int | None  # None if no size fits the IDs
    has_outputs: bool = True
    # Why the times cannot be used, if the file has some.
    time_fault: str | None = None

    def __len__(self) -> int:
        return len(self.requests)

    def take(self, which: Ints | NDArray[np.bool_] | slice) -> Self:
        return replace(self, requests=self.requests[which])

    @property
    def has_times(self) -> bool:
        return not np.isnan(self.requests["time"]).all()

    def arrivals(self, seconds_per_token: float) -> Floats:
        """A turn with a delay waits for the one before it, which decodes at this pace."""
        times: Floats = self.requests["time"].copy()
        follows = ~np.isnan(self.requests["delay"])
        if follows.any():
            order = np.argsort(self.requests["session"], kind="stable")
            follows = follows[order]
            decoding = self.requests["output_len"][order] * seconds_per_token
            elapsed = np.where(follows, self.requests["delay"][order] + np.roll(decoding, 1), 0)
            elapsed = np.cumsum(elapsed)
            opener = np.maximum.accumulate(np.where(follows, 0, np.arange(len(order))))
            times[order] = times[order][opener] + elapsed - elapsed[opener]
        return times

    def requests_per_s(self, seconds_per_token: float = 0.0) -> float | None:
        """One over the mean time between arrivals."""
        if self.time_fault or not self.has_times:
            return None
        span = float(np.ptp(self.arrivals(seconds_per_token)))
        return (len(self) - 1) / span if span else None


def read_trace(file: PromptFile, entries: Iterable[Entry], say: Callable[[str], object]) -> Trace:
    """Each of the file's `entries` must have its `prompt_len`. No request is left out."""
    table = _Table()
    for entry in entries:
        table.add(entry)
    requests = np.frombuffer(table.rows, REQUEST)
    fault = file.clock.question
    if file.clock.unit:
        requests["time"] *= file.clock.unit.seconds
    if table.first_untimed and file.clock.field and not file.clock.fault:
        fault = f"{table.first_untimed}: it has no `{file.clock.field}`, which others have"
    if not np.isnan(requests["time"]).all():
        requests["time"] -= np.nanmin(requests["time"])
    if table.latest_turns:
        say(f"It has {counted(len(table.latest_turns), 'session')}.")
    if 2 * table.shorter_turns > table.whole_turns:
        say(
            "Most turns of a session are shorter than the turn before, and each was taken for a "
            "whole context. A turn that only adds to its session needs a `delay`."
        )
    block_size = table.block_size or _fitting_block_size(requests)
    if table.block_ids and block_size and not table.block_size:
        say(f"Each of the `hash_ids` stands for {block_size} tokens, by the prompts' lengths.")
    elif not block_size:
        say("The `hash_ids` are left out: no size of block fits them. Give it as `block_size`.")
    name = file.path.name or str(file.path)
    ids = np.frombuffer(table.block_ids, np.uint32)
    has_outputs = bool((requests["output_len"] != UNKNOWN).any())
    return Trace(name, requests, ids, block_size, has_outputs, fault)


def decoding_requests(trace: Trace, say: Callable[[str], object]) -> NDArray[np.bool_]:
    """Which requests decode at all. Those with no output length are given the others' mean."""
    outputs = trace.requests["output_len"]
    decodes: NDArray[np.bool_] = (trace.requests["prompt_len"] >= 2) & (outputs != 0)
    if not decodes.any():
        raise KVFillError(f"{trace.name} holds no request with a prompt of 2 tokens and an output")
    if idle := int(np.count_nonzero(~decodes)):
        say(f"Left out {counted(idle, 'request')} with no output, or a prompt under two tokens.")
    is_known = decodes & (outputs != UNKNOWN)
    if is_known.any() and (is_known != decodes).any():
        outputs[outputs == UNKNOWN] = mean = round(outputs[is_known].mean())
        say(f"Those with no output length count with the others' mean, {mean}.")
    return decodes


class _Table:
    def __init__(self) -> None:
        self.rows, self.block_ids = bytearray(), array("I")
        self.latest_turns: dict[str, int] = {}  # where each session's lies in `rows`
        self.block_size: int | None = None
        self.first_untimed: str | None = None
        self.whole_turns = self.shorter_turns = 0

    def add(self, entry: Entry) -> None:
        if entry.prompt_len is None:
            raise KVFillError(f"{entry.where}: it holds text, and the first only a length")
        length, delay, session = entry.prompt_len, None, len(self.rows) // ROW.size
        first_id, num_ids = len(self.block_ids), 0
        ids = _as_numbers(entry.blocks.ids) if entry.blocks else None
        if entry.session is not None:
            if (offset := self.latest_turns.get(entry.session)) is not None:
                before, its_output, _, _, session, _, its_first, its_num, _ = ROW.unpack_from(
                    self.rows, offset
                )
                # IDs that begin as the last turn's did show that the length is the whole context's.
                repeats = bool(ids and its_num and ids[0] == self.block_ids[its_first])
                if entry.is_addition and not repeats:
                    length += before + max(its_output, 0)
                    first_id, num_ids, ids = its_first, its_num, None
                elif not ids:
                    self.whole_turns += 1
                    self.shorter_turns += length < before
                delay = entry.delay if entry.time is None else None
            self.latest_turns[entry.session] = len(self.rows)
        if ids and entry.blocks:
            self.block_ids += ids
            num_ids, self.block_size = len(ids), self.block_size or entry.blocks.size
        if entry.time is None and delay is None:
            self.first_untimed = self.first_untimed or entry.where
        self.rows += ROW.pack(
            length,
            UNKNOWN if entry.output_len is None else entry.output_len,
            np.nan if entry.time is None else entry.time,
            np.nan if delay is None else delay,
            session,
            session + 1 if entry.blocks and entry.blocks.are_local else 0,
            first_id,
            num_ids,
            entry.session is not None and not ids,
        )


def _as_numbers(ids: list[Any]) -> "array[int]":
    """Only IDs that follow the same ones are ever compared, so 32 bits tell them apart."""
    try:
        return array("I", ids)
    except (TypeError, OverflowError):
        return array("I", map(_as_number, map(str, ids)))


def _as_number(text: str) -> int:
    if text.isdecimal() and len(text) <= 10 and int(text) >> 32 == 0:
        return int(text)
    return zlib.crc32(text.encode(errors="replace"))


def _fitting_block_size(requests: NDArray[np.void]) -> int | None:
    """The size at which prompts have an ID for each block, with or without a partial last one."""
    has_own_ids = (requests["num_ids"] > 0) & ~requests["continues"]
    lengths, counts = requests["prompt_len"][has_own_ids], requests["num_ids"][has_own_ids]
    for size in BLOCK_SIZES:
        if np.count_nonzero(np.abs(lengths / size - counts) < 1) >= 0.9 * len(counts):
            return size
    # IDs may also name only the start of a prompt.
    return BLOCK_SIZES[0] if (counts - 1 < lengths / BLOCK_SIZES[0]).all() else None
