"""The records of JSON Lines and of JSON, one at a time, each with its place in the file."""

import json
import re
from collections.abc import Iterator
from typing import Any

from kvfill.errors import KVFillError
from kvfill.measure.inputs.fields import key_of
from kvfill.measure.inputs.nested import Placed, is_session
from kvfill.measure.inputs.rows import fields_of, gives_input
from kvfill.measure.inputs.shapes import input_keys
from kvfill.measure.inputs.source import BLOCK_CHARS, MAX_RECORD_CHARS, Source, too_long
from kvfill.measure.prompt_options import PromptOptions
from kvfill.text import parse_json, without_repeats

DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
BLANK = re.compile(r"\s*")
# An error this near to the end of what has been read may only be a word that is cut in two.
LONGEST_WORD = len("-Infinity")
# Before `requests`, they show that it is one session's, and no wrapped list of records.
SESSION_KEYS = {"block_size", "hash_id_scope"}


def read_json_lines(source: Source, _: PromptOptions) -> Iterator[Placed]:
    # Not by `splitlines`, which also splits at characters that a JSON string may hold.
    lines = (line for block in source.whole_lines() for line in block[:-1].split("\n"))
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith(("#", "//")):
            try:
                record = DECODER.decode(line)
            except (ValueError, RecursionError):
                record = parse_json(line, f"{source.path}, line {number}")  # It names the fault.
            yield f"line {number}", record


def read_json(source: Source, options: PromptOptions) -> Iterator[Placed]:
    """An array, an object that wraps one, or one record; or several of those, as `jq` prints."""
    cursor = _Cursor(source)
    for start in iter(cursor.peek, ""):
        if start == "[" and not re.match(r'\[\s*(\d|\{\s*"role")', cursor.ahead()):
            yield from cursor.items()
        elif start == "{":
            yield from _unwrapped(cursor, options)
        else:
            yield cursor.place(), cursor.value()


class _DoesNotFit(KVFillError):
    pass


class _Cursor:
    """Steps through the outer levels, and has `json` parse each value within them.

    Streaming parsers refuse the NaN that Python writes, and put no limit on one value's size.
    """

    def __init__(self, source: Source) -> None:
        self._path, self._chunks = source.path, source.blocks()
        self._text, self._at, self._line = "", 0, 1

    def place(self) -> str:
        return f"line {self._line}"

    def where(self) -> str:
        return f"{self._path}, {self.place()}"

    def ahead(self) -> str:
        return self._text[self._at : self._at + 256]

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            blank = BLANK.match(self._text, self._at)
            self._advance(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            wanted = " or ".join(map(repr, expected))
            found = repr(found) if found else "the end of the file"
            raise KVFillError(f"{self.where()}: not valid JSON: expected {wanted}, not {found}")
        self._at += 1
        return found

    def value(self, max_chars: int = MAX_RECORD_CHARS) -> Any:
        self.peek()
        while True:
            failure = None
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                failure = error
                end = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            except RecursionError:
                raise KVFillError(f"{self.where()}: nested too deeply") from None
            except ValueError as error:
                raise KVFillError(f"{self.where()}: {error}") from None
            if end - self._at > max_chars:
                raise _DoesNotFit(too_long(self.where()))
            if len(self._text) - end > LONGEST_WORD or not self._read_more():
                break
        if failure:
            self._advance(failure.pos)
            raise KVFillError(f"{self.where()}: not valid JSON: {failure.msg}")
        self._advance(end)
        return value

    def members(self, brackets: str) -> Iterator[None]:
        """Stops before each member of an array or object, for the caller to read."""
        self.take(brackets[0])
        if self.peek() == brackets[1]:
            self.take(brackets[1])
            return
        yield
        while self.take(f",{brackets[1]}") == ",":
            yield

    def items(self) -> Iterator[Placed]:
        for number, _ in enumerate(self.members("[]"), 1):
            yield f"item {number}", self.value()

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that parsing a long value again costs no more than once."""
        count = max(1, (len(self._text) - self._at) // BLOCK_CHARS)
        if more := "".join(next(self._chunks, "") for _ in range(count)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _unwrapped(cursor: _Cursor, options: PromptOptions) -> Iterator[Placed]:
    """An object's records: itself if it gives an input, or else those of its one list."""
    place, where = cursor.place(), cursor.where()
    fields: dict[str, Any] = {}
    streamed = []
    is_record = False
    for _ in cursor.members("{}"):
        if cursor.peek() != '"':
            cursor.take('"')
        key = cursor.value()
        if key in fields:
            raise KVFillError(f"{where}: the key {key!r} is given twice")
        cursor.take(":")
        is_record |= gives_input([key], options)
        is_record |= key == "requests" and not SESSION_KEYS.isdisjoint(fields)
        try:
            may_be_long = is_record or cursor.peek() != "["
            fields[key] = cursor.value(MAX_RECORD_CHARS if may_be_long else BLOCK_CHARS)
        except _DoesNotFit:
            if may_be_long:
                raise
            streamed.append(key)
            if len(streamed) == 1:
                yield from cursor.items()
            else:
                break
    lists = {key: value for key, value in fields.items() if isinstance(value, list) and value}
    holders = [key for key, value in lists.items() if _gives_input(value[0], options)]
    # Counts beside a list of records that have their own are that list's totals.
    logs = [key for key in holders if input_keys([*map(key_of, fields_of([lists[key][0]]))])]
    if logs and not is_session(fields) and not options.prompt_field:
        found = streamed + logs
    elif is_record or is_session(fields) or _gives_input(fields, options):
        found = streamed and [*streamed, *(key for key in fields if gives_input([key], options))]
    else:
        found = streamed + holders or list(lists)
    if len(found) > 1:
        raise KVFillError(
            f"{where}: the prompts could be in {' or '.join(map(repr, found[:5]))}; "
            "save one of them by itself"
        )
    if not found:
        yield place, fields
    elif not streamed:
        for number, record in enumerate(fields[found[0]], 1):
            yield f"{place}, item {number}", record


def _gives_input(value: object, options: PromptOptions) -> bool:
    return isinstance(value, dict) and gives_input(fields_of([value]), options)
