"""What a log says of sessions: whose turn a request is, what it waits for, and what it shares."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.inputs import fields, selection, sessions
from kvfill.measure.inputs.columns import IS_CHAT, NO_LABEL, TEXT_BLOCKS, Columns
from kvfill.measure.inputs.dates import PER_SECOND
from kvfill.measure.inputs.fields import unit_in
from kvfill.measure.inputs.log_arrivals import LogArrivals
from kvfill.measure.inputs.rows import Bools
from kvfill.measure.inputs.selection import Selection
from kvfill.measure.inputs.sessions import NO_TURN
from kvfill.measure.inputs.shapes import Shape
from kvfill.measure.inputs.times import decimal_in
from kvfill.measure.inputs.trace_table import Floats, Ints
from kvfill.measure.prompt_options import PromptOptions
from kvfill.text import counted

TEXT_BLOCK_TOKENS = 16
# Of the blocks that `hash_ids` name, where a file does not say. The first is Mooncake's.
BLOCK_SIZES = (512, 16, 64, 256, 128, 32, 8, 4, 2, 1)


class TurnReader:
    """Its arrays have a value for each row of the file, and are None where the log has nothing."""

    def __init__(
        self, columns: Columns, shape: Shape, kept: Bools, options: PromptOptions, path: Path
    ) -> None:
        self._columns, self._shape, self._options = columns, shape, options
        self.words: list[str] = []
        self.notices: list[str] = []
        self.labels = self._labels(path)
        self.follows = np.zeros(columns.size, np.bool_)  # It waits for its session's last turn.
        self._delays: Floats | None = None
        self._order = next((columns.numbers(key) for key in columns.find(shape.turn)), None)
        if self.labels is not None:
            self.labels[~kept] = NO_LABEL
            self._previous = sessions.previous_turns(self.labels, self._order)
        self._blocks = next(iter(columns.find(TEXT_BLOCKS, shape.blocks, "hash_ids")), None)
        self.block_ids = np.zeros(0, np.uint32)
        self._was_added = np.zeros(columns.size, np.bool_)
        if self._blocks:
            self._counts, self.block_ids = columns.block_ids(self._blocks)
            self._firsts = np.cumsum(self._counts) - self._counts

    def read_waits(self, arrivals: LogArrivals, inputs: Floats, outputs: Floats) -> None:
        """A turn that holds only what it adds to its session gets its whole context in `inputs`."""
        columns, shape = self._columns, self._shape
        if self.labels is None:
            return
        additions = np.zeros(columns.size, np.bool_)
        for key in columns.find(shape.wait_after or "delay~")[:1]:
            numbers, name = columns.numbers(key, decimal_in), columns.names[key]
            if (numbers < 0).any():
                shown = columns.shown(key, int((numbers < 0).argmax()))
                arrivals.fail(f"{shown}; write a number of 0 or more")
            seconds = numbers.clip(0) / PER_SECOND[unit_in(name) or self._options.time_unit or "ms"]
            self.follows = self._previous != NO_TURN
            if shape.wait_after:
                seconds = np.nan_to_num(seconds[self._previous])
            else:
                self.follows &= ~np.isnan(seconds) & ~arrivals.has_time
                additions |= self.follows
            self._delays = np.where(self.follows, seconds, np.nan)
            if self.follows.any():
                self.words.append(f"a turn follows its session's previous one by `{name}`")
        # As aiperf has it: a chat holds its history, and a turn's text or length does not.
        for key in columns.find(IS_CHAT):
            additions &= ~columns.matches(key, "true")
        for key in columns.find("message_mode"):
            additions |= columns.matches(key, "delta")
        for row in np.flatnonzero(additions & (self._previous != NO_TURN)):
            self._add_to_context(row, self._previous[row], inputs, outputs)

    def drop_orphans(self, chosen: Selection) -> None:
        """A turn that waits for another goes with it."""
        if self.follows.any():
            awaited = np.where(self.follows, self._previous, np.arange(len(self.follows)))
            chosen.drop(~chosen.kept[sessions.roots_of(awaited)], selection.OUTSIDE)

    def in_order(self, rows: Ints) -> Ints:
        if self._order is None or self.labels is None:
            return rows
        ordered: Ints = rows[np.lexsort((self._order[rows], self.labels[rows]))]
        return ordered

    def fill(self, requests: NDArray[np.void], rows: Ints, arrivals: LogArrivals) -> None:
        """Their lengths and times must be there."""
        requests["delay"] = np.nan if self._delays is None else self._delays[rows]
        requests["session"] = np.arange(len(rows), dtype=np.int32)
        if self._blocks:
            requests["first_id"], requests["num_ids"] = self._firsts[rows], self._counts[rows]
        if self.labels is not None:
            labels = self.labels[rows]
            requests["session"] = sessions.first_turns(labels)
            has_own_ids = (requests["num_ids"] > 0) & ~self._was_added[rows]
            requests["continues"] = (labels != NO_LABEL) & ~has_own_ids
            for key in self._columns.find(self._shape.prefix):
                # A context that was compacted keeps little of the turn before.
                before = requests["prompt_len"][sessions.previous_turns(labels)]
                requests["continues"] &= 2 * self._columns.numbers(key)[rows] >= before
            self._doubt_short_turns(requests, rows, labels)
        for key in self._columns.find("hash_id_scope") if self._blocks != TEXT_BLOCKS else ():
            is_local = self._columns.matches(key, "local")[rows]
            requests["scope"] = np.where(is_local, requests["session"] + 1, 0)
        if self.labels is not None and not self._shape.has_own_times:
            self._part_users(requests, labels, arrivals.lives(rows, requests["output_len"]))

    def block_size(self, requests: NDArray[np.void]) -> int | None:
        """None if no size fits the IDs."""
        if not self._blocks or self._blocks == TEXT_BLOCKS:
            return TEXT_BLOCK_TOKENS if self._blocks else BLOCK_SIZES[0]
        for key in self._columns.find(self._shape.block_size, "block_size"):
            sizes = self._columns.numbers(key)
            if (sizes >= 1).any():
                return int(sizes[(sizes >= 1).argmax()])
        size, name = _fitting_block_size(requests), self._columns.names[self._blocks]
        self.notices.append(
            f"Each of the `{name}` stands for {size} tokens, by the prompts' lengths."
            if size
            else f"The `{name}` are left out: no size of block fits them. Give it as `block_size`."
        )
        return size

    def _labels(self, path: Path) -> Ints | None:
        columns, named = self._columns, self._options.session_field
        key = columns.named(named, path) if named else None
        key = key or columns.first(self._shape.session, fields.SESSIONS)
        if not key:
            return None
        if not self._shape.has_own_times:
            self.words.append(f"session is `{columns.names[key]}`")
        parents = (
            columns.find(self._shape.parent) if key in columns.find(self._shape.session) else []
        )
        labels, _ = columns.labels(key, *parents[:1])
        return sessions.chained(*labels) if parents else labels[0]

    def _add_to_context(self, row: int, before: int, inputs: Floats, outputs: Floats) -> None:
        if self._blocks:
            firsts, counts, ids = self._firsts, self._counts, self.block_ids
            has_ids = self._blocks != TEXT_BLOCKS and counts[row] and counts[before]
            # IDs that begin as the last turn's did show that the length is the whole context's.
            if has_ids and ids[firsts[row]] == ids[firsts[before]]:
                return
            firsts[row], counts[row] = firsts[before], counts[before]
        inputs[row] += inputs[before] + np.nan_to_num(outputs[before])
        self._was_added[row] = True

    def _doubt_short_turns(self, requests: NDArray[np.void], rows: Ints, labels: Ints) -> None:
        if np.isnan(requests["time"]).any():
            previous, lengths = sessions.previous_turns(labels), requests["prompt_len"]
            are_whole = (previous != NO_TURN) & requests["continues"] & ~self._was_added[rows]
            if 2 * (lengths < lengths[previous])[are_whole].sum() > are_whole.sum():
                self.notices.append(
                    "Most turns of a session are shorter than the turn before, and each was taken "
                    "for a whole context. A turn that only adds to its session needs a `delay`."
                )

    def _part_users(self, requests: NDArray[np.void], labels: Ints, lives: Floats) -> None:
        # A turn that waits for another stays with it, so such a session stays whole.
        labels = np.where(np.isin(labels, labels[np.isnan(requests["time"])]), NO_LABEL, labels)
        times = requests["time"]
        users = sessions.one_user_each(labels, times, times + lives, requests["prompt_len"])
        parted = np.unique(labels[users != labels])
        if len(parted):
            which = labels != NO_LABEL
            requests["session"][which] = sessions.first_turns(users)[which]
            self.notices.append(
                f"In {counted(len(parted), 'session')} requests overlap in time, so they count as "
                "those of several users."
            )


def _fitting_block_size(requests: NDArray[np.void]) -> int | None:
    """The size at which prompts have an ID for each block, with or without a partial last one."""
    has_own_ids = (requests["num_ids"] > 0) & ~requests["continues"]
    lengths, counts = requests["prompt_len"][has_own_ids], requests["num_ids"][has_own_ids]
    for size in BLOCK_SIZES:
        if np.count_nonzero(np.abs(lengths / size - counts) < 1) >= 0.9 * len(counts):
            return size
    # IDs may also name only the start of a prompt.
    return BLOCK_SIZES[0] if (counts - 1 < lengths / BLOCK_SIZES[0]).all() else None
