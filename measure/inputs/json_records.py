"""The records of JSON Lines and of JSON, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from kvfill.errors import KVFillError
from kvfill.measure.inputs.fields import NESTS, field_name, is_prompt_field
from kvfill.measure.inputs.records import Entry, RecordReader, is_session
from kvfill.measure.inputs.source import HEAD_CHARS, MAX_RECORD_CHARS, Source, too_long
from kvfill.measure.prompt_options import PromptOptions
from kvfill.text import parse_json, without_repeats

DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
BLANK = re.compile(r"[\s\ufeff]*")  # Joined files keep their BOMs.
# An error this near to the end of what has been read may only be a word that is cut in two.
LONGEST_WORD = len("-Infinity")
# Before `requests`, they show that it is one session's, and no wrapped list of records.
SESSION_KEYS = {"block_size", "hash_id_scope"}


def read_json_lines(source: Source, reader: RecordReader) -> Iterator[Entry]:
    for number, line in enumerate(source.lines(), 1):
        if line := line.removeprefix("\ufeff").strip():
            where = f"{source.path}, line {number}"
            yield from reader.entries(parse_json(line, where), where)


def read_json(source: Source, reader: RecordReader) -> Iterator[Entry]:
    """An array, an object that wraps one, or one record; or several of those, as `jq` prints."""
    cursor = _Cursor(source)
    while start := cursor.peek():
        where = cursor.where()
        if start == "[" and not re.match(r'\[\s*(\d|\{\s*"role")', cursor.ahead()):
            records = cursor.items()
        elif start == "{":
            records = _unwrapped(cursor, reader.options)
        else:
            records = iter([(where, cursor.value())])
        for where, record in records:
            yield from reader.entries(record, where)


class _DoesNotFit(KVFillError):
    pass


class _Cursor:
    """Steps through the outer levels, and has `json` parse each value within them.

    Streaming parsers refuse the NaN that Python writes, and put no limit on one value's size.
    """

    def __init__(self, source: Source) -> None:
        self._path, self._chunks = source.path, source.chunks()
        self._text, self._at, self._line = "", 0, 1

    def where(self) -> str:
        return f"{self._path}, line {self._line}"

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

    def items(self) -> Iterator[tuple[str, object]]:
        for number, _ in enumerate(self.members("[]"), 1):
            yield f"{self._path}, item {number}", self.value()

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that parsing a long value again costs no more than once."""
        count = max(1, (len(self._text) - self._at) // HEAD_CHARS)
        if more := "".join(next(self._chunks, "") for _ in range(count)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _unwrapped(cursor: _Cursor, options: PromptOptions) -> Iterator[tuple[str, object]]:
    """An object's records: itself if it has a prompt's field, or else those of its one list."""
    where = cursor.where()
    fields: dict[str, Any] = {}
    streamed = []
    has_prompt = False
    for _ in cursor.members("{}"):
        if cursor.peek() != '"':
            cursor.take('"')
        if (key := cursor.value()) in fields:
            raise KVFillError(f"{where}: the key {key!r} is given twice")
        cursor.take(":")
        has_prompt |= is_prompt_field(key, options)
        has_prompt |= field_name(key) == "requests" and not SESSION_KEYS.isdisjoint(fields)
        if has_prompt or cursor.peek() != "[":
            fields[key] = cursor.value()
            continue
        try:
            fields[key] = cursor.value(HEAD_CHARS)
        except _DoesNotFit:
            streamed.append(key)
            if len(streamed) > 1:
                break
            yield from cursor.items()
    has_prompt |= is_session(fields) or _has_usage(fields, options)
    lists = streamed + [key for key, value in fields.items() if _holds_records(value, options)]
    if not lists and not has_prompt:
        lists = [key for key, value in fields.items() if isinstance(value, list) and value]
    if has_prompt:
        lists = streamed and [*streamed, *(key for key in fields if is_prompt_field(key, options))]
    if len(lists) > 1:
        raise KVFillError(
            f"{where}: the prompts could be in {' or '.join(map(repr, lists[:5]))}; "
            "save one of them by itself"
        )
    if not lists:
        yield where, fields
    elif not streamed:
        for number, record in enumerate(fields[lists[0]], 1):
            yield f"{where}, item {number}", record


def _holds_records(value: object, options: PromptOptions) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        any(is_prompt_field(key, options) for key in first) or _has_usage(first, options)
    )


def _has_usage(record: dict[str, Any], options: PromptOptions) -> bool:
    """As a response has, beside its list of choices."""
    nests = [value for key, value in record.items() if field_name(key) in NESTS]
    return any(
        isinstance(nest, dict) and any(is_prompt_field(key, options) for key in nest)
        for nest in nests
    )
