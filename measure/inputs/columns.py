"""Gathers, over a whole file, the few columns that could say something of its requests."""

import bisect
import re
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kvfill.errors import KVFillError
from kvfill.measure.inputs import fields
from kvfill.measure.inputs.dates import compact_times
from kvfill.measure.inputs.fields import PLACEHOLDERS, key_of, matching, pattern_of, terms_of
from kvfill.measure.inputs.rows import (
    NESTED,
    Array,
    Bools,
    Rows,
    as_array,
    as_bools,
    as_values,
    as_words,
)
from kvfill.measure.inputs.shapes import TOOLS, declared_names
from kvfill.measure.inputs.trace_table import Floats, Ints
from kvfill.measure.prompt_options import PromptOptions

# Fields that kvfill adds to a file's own.
ADDED = ROW_OF_TOTALS, TEXT_LENGTH, TEXT_BLOCKS, IS_CHAT = "@total", "@length", "@blocks", "@chat"
NO_LABEL, NO_NUMBER = -1, -np.inf  # An empty number is NaN.
MAX_COLUMNS, MAX_NUMBER_CHARS = 1000, 40
COUNTS = pattern_of(
    f"{fields.INPUTS} {fields.OUTPUTS} {fields.OUTPUT_LIMITS} {fields.TOTALS}", anywhere=True
)
OTHERS = pattern_of(
    f"{fields.TIMES} {fields.LATENCIES} {fields.SESSIONS} {fields.RESPONSE_IDS} {fields.MODELS} "
    f"{fields.STATUSES} {fields.KINDS} {fields.ERRORS} {fields.SUCCESSES} "
    f"{fields.REQUEST_COUNTS} {fields.SHARING} {declared_names()} {' '.join(ADDED)}"
)
# Under any other such name, the values show whether it is HTTP's.
MAY_BE_A_STATUS = re.compile(".*(status|code)")
BLOCK_IDS = pattern_of(f"hash_ids {TEXT_BLOCKS} {' '.join(shape.blocks for shape in TOOLS)}")
# "1.000" is a thousand in much of the world, and R writes 100000 as 1e+05.
WHOLE_NUMBER = re.compile(r"\+?\d+(\.0{1,2}|\.0{4,})?|\d+(\.\d+)?e\+?\d+", re.IGNORECASE)
NO_IDS = (
    *(*PLACEHOLDERS, NESTED, "unknown", "anonymous", "anon", "guest", "default", "unset", "(none)"),
    *("<none>", "(null)", "<nil>", "-1", "false", "00000000-0000-0000-0000-000000000000"),
)


def is_read(key: str, options: PromptOptions) -> bool:
    named = *terms_of(options.prompt_field), *terms_of(options.output_field)
    others = options.time_field or "", options.session_field or ""
    return _is_known(key) or (bool(key) and key in map(key_of, (*named, *others)))


@lru_cache(maxsize=4096)
def _is_known(key: str) -> bool:
    return any(x.fullmatch(key) for x in (COUNTS, OTHERS, MAY_BE_A_STATUS)) or fields.is_part(key)


def count_in(text: str) -> float:
    return float(text) if WHOLE_NUMBER.fullmatch(text) else NO_NUMBER


class Columns:
    """Each is asked for by its key, and has a value for every row of the file."""

    def __init__(self, options: PromptOptions) -> None:
        self._options = options
        self.size = 0
        self.are_cells = False
        self.names: dict[str, str] = {}  # as they are written
        self.all_names: dict[str, None] = {}  # for a message, with those that are not gathered
        self._chunks: dict[str, list[tuple[int, Array]]] = {}
        self._places: list[tuple[int, str, Array]] = []

    def add(self, rows: Rows) -> None:
        if len(self.all_names) < MAX_COLUMNS:
            self.all_names |= dict.fromkeys(name for name in rows.fields if name not in ADDED)
        for key in (key for key in rows.names if is_read(key, self._options)):
            self.names.setdefault(key, rows.names[key][0])
            self._chunks.setdefault(key, []).append((self.size, _compact(key, rows.values(key))))
        if len(self.names) > MAX_COLUMNS:
            raise KVFillError(f"{rows.where(0)}: over {MAX_COLUMNS} fields could hold a count")
        self._places.append((self.size, rows.origin, rows.places))
        self.size, self.are_cells = self.size + len(rows), rows.are_cells

    def find(self, *lists: str, anywhere: bool = False) -> list[str]:
        return matching(self.names, " ".join(lists), anywhere)

    def first(self, *lists: str) -> str | None:
        """Of these fields, the first that has any value."""
        return next((key for key in self.find(*lists) if self.has(key).any()), None)

    def named(self, name: str, path: object) -> str:
        """The key of a field that the user named."""
        if key_of(name) not in self.names:
            raise fields.no_such_field(path, name, self.all_names)
        return key_of(name)

    def where(self, row: int) -> str:
        start, origin, places = self._places[bisect.bisect(self._places, row, key=_start) - 1]
        return f"{origin}{places[row - start]}"

    def shown(self, key: str, row: int) -> str:
        """The row's place, and what it holds there."""
        start, chunk = self._chunks[key][bisect.bisect(self._chunks[key], row, key=_start) - 1]
        return f"{self.where(row)}: `{self.names[key]}` is {str(chunk[row - start])[:40]!r}"

    def chunks(self, key: str) -> Iterator[tuple[slice, Array]]:
        return ((slice(start, start + len(chunk)), chunk) for start, chunk in self._chunks[key])

    def has(self, key: str) -> Bools:
        return self._each(key, lambda chunk: as_bools(_without(chunk, PLACEHOLDERS).is_valid()))

    def has_text(self, key: str) -> bool:
        return any(_is_text(chunk) for _, chunk in self._chunks[key])

    def matches(self, key: str, values: str) -> Bools:
        """`values` is a regular expression in lower case."""
        whole = f"^({values})$"
        return self._each(key, lambda c: as_bools(pc.match_substring_regex(as_values(c), whole)))

    def numbers(self, key: str, parse: Callable[[str], float] = count_in) -> Floats:
        found = np.full(self.size, np.nan)
        for rows, chunk in self.chunks(key):
            if pa.types.is_integer(chunk.type) or pa.types.is_floating(chunk.type):
                found[rows] = chunk.to_numpy(zero_copy_only=False)
            else:
                coded = _without(as_words(chunk), PLACEHOLDERS).dictionary_encode()
                values = np.array([*map(parse, coded.dictionary.to_pylist()), np.nan])
                found[rows] = values[coded.indices.fill_null(-1).to_numpy()]
        return found

    def labels(self, *keys: str) -> tuple[list[Ints], Array]:
        """Each column as numbers, and what those stand for. A placeholder has none."""
        places = [(index, *each) for index, key in enumerate(keys) for each in self.chunks(key)]
        texts = [_without(as_words(chunk), NO_IDS).cast(pa.large_string()) for *_, chunk in places]
        coded = pa.concat_arrays(texts).dictionary_encode()
        codes, done = coded.indices.fill_null(NO_LABEL).to_numpy(), 0
        found = [np.full(self.size, NO_LABEL) for _ in keys]
        for index, rows, chunk in places:
            found[index][rows] = codes[done : done + len(chunk)]
            done += len(chunk)
        return found, coded.dictionary

    def block_ids(self, key: str) -> tuple[Ints, Any]:
        """How many each row has, and all of them in a row."""
        counts = np.zeros(self.size, np.int64)
        for rows, chunk in self.chunks(key):
            counts[rows] = np.diff(chunk.offsets.to_numpy())
        return counts, np.concatenate([chunk.values.to_numpy() for _, chunk in self.chunks(key)])

    def _each(self, key: str, test: Callable[[Array], Bools]) -> Bools:
        found = np.zeros(self.size, np.bool_)
        for rows, chunk in self.chunks(key):
            found[rows] = test(chunk)
        return found


def _start(chunk: tuple[Any, ...]) -> int:
    return int(chunk[0])


def _is_text(chunk: Array) -> bool:
    return chunk.type in (pa.string(), pa.large_string())


def _without(chunk: Array, placeholders: Iterable[str]) -> Array:
    if pa.types.is_floating(chunk.type):
        return pc.if_else(chunk.is_nan(), None, chunk)
    if not _is_text(chunk):
        return chunk
    is_none = pc.is_in(pc.ascii_lower(as_words(chunk)), pa.array(placeholders))
    return pc.if_else(is_none, None, chunk)


def _compact(key: str, values: list[Any] | Array) -> Array:
    """Counts and dates take several times the memory as text."""
    if BLOCK_IDS.fullmatch(key):
        return _block_ids(values if isinstance(values, list) else values.to_pylist())
    chunk = as_array(values)
    if _is_text(chunk) and COUNTS.fullmatch(key):
        with suppress(pa.ArrowInvalid):
            return chunk.cast(pa.int32())
    if _is_text(chunk) and fields.is_part(key):  # `reasoning` may be a count, or pages of text.
        return pc.utf8_slice_codeunits(chunk, 0, MAX_NUMBER_CHARS)
    if _is_text(chunk) and pattern_of(fields.TIMES).fullmatch(key):
        return compact_times(chunk)
    return chunk


def _block_ids(rows: list[Any]) -> Array:
    """Only IDs that follow the same ones are ever compared, so 32 bits tell them apart."""
    ids, offsets = array("I"), [0]
    for row in rows:
        some = row if isinstance(row, list) else re.findall(r"\w+", "" if row is None else str(row))
        try:
            ids += array("I", some)
        except (TypeError, OverflowError):
            ids += array("I", map(_block_id, map(str, some)))
        offsets.append(len(ids))
    return pa.ListArray.from_arrays(offsets, np.frombuffer(ids, np.uint32))


def _block_id(text: str) -> int:
    if text.isdecimal() and len(text) <= 10 and int(text) >> 32 == 0:
        return int(text)
    return zlib.crc32(text.encode(errors="replace"))
