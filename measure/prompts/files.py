"""Reads a file of prompts. Nothing here needs a model, so mistakes show at once."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvfill.errors import KVFillError
from kvfill.text import parse_json, read_text, without_repeats

MAX_FILE_BYTES = 1 << 30
FIELDS = ("prompt", "prompt_token_ids", "messages", "conversations")
USERS = ("human", "user")


@dataclass(frozen=True)
class Entry:
    """One prompt: exactly one of the three is set."""

    where: str
    text: str | None = None
    token_ids: list[int] | None = None
    messages: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class PromptFile:
    path: Path
    entries: list[Entry]
    is_corpus: bool  # running text, which `--context` cuts into prompts


def read_prompt_file(path: Path) -> PromptFile:
    path = path.expanduser()
    if path.is_dir():
        files = [
            each
            for each in sorted(path.rglob("*"))
            if each.is_file() and not any(p.startswith(".") for p in each.relative_to(path).parts)
        ]
        if sum(each.stat().st_size for each in files) > MAX_FILE_BYTES:
            raise KVFillError(f"{path} is too large: the limit is {MAX_FILE_BYTES >> 20} MiB")
        entries = [
            entry for each in files for entry in _text(each, read_text(each, MAX_FILE_BYTES))
        ]
        is_corpus = True
    else:
        text = read_text(path, MAX_FILE_BYTES)
        start, suffix = text[:4096].lstrip(), path.suffix.lower()
        is_corpus = suffix not in (".json", ".jsonl", ".ndjson") and not start.startswith('{"')
        if is_corpus:
            entries = list(_text(path, text))
        elif re.match(r"\[\s*[{\]]", start):
            entries = list(_json_array(path, text))
        else:
            entries = list(_json_lines(path, text))
    if not entries:
        raise KVFillError(f"{path} holds no prompt")
    return PromptFile(path, entries, is_corpus)


def _text(path: Path, text: str) -> Iterator[Entry]:
    if lines := [line for line in text.split("\n") if line.strip()]:
        yield Entry(str(path), text="\n".join(lines))


def _json_lines(path: Path, text: str) -> Iterator[Entry]:
    # Not `splitlines`, which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.removeprefix("\ufeff").strip():  # Joined files keep their BOMs.
            where = f"{path}, line {number}"
            yield _entry(parse_json(line, where), where)


def _json_array(path: Path, text: str) -> Iterator[Entry]:
    for number, item in enumerate(parse_json(text, str(path)), 1):
        yield _entry(item, f"{path}, item {number}")


def _entry(item: object, where: str) -> Entry:
    fields = _fields(item, where)
    given = [name for name in FIELDS if fields.get(name) is not None]
    if len(given) != 1:
        found = " and ".join(given) or "none of them"
        raise KVFillError(f"{where}: give exactly one of {', '.join(FIELDS)}; it has {found}")
    name, value = given[0], fields[given[0]]
    if name == "prompt":
        return Entry(where, text=_string(value, "prompt", where))
    if not isinstance(value, list):
        raise KVFillError(f"{where}: {name} must be a list")
    if name == "prompt_token_ids":
        if not set(map(type, value)) <= {int}:
            raise KVFillError(f"{where}: prompt_token_ids must be whole numbers")
        return Entry(where, token_ids=value)
    if name == "messages":
        messages = [_fields(message, where) for message in value]
        if not messages:
            raise KVFillError(f"{where}: messages is empty")
        for message in messages:
            message["role"] = (
                _string(message.get("role"), "a message's role", where).strip().lower()
            )
            if not message.get("tool_calls"):
                _string(message.get("content"), "a message's content", where)
        return Entry(where, messages=messages)
    # ShareGPT: the user's first turn, as it is.
    for turn in (_fields(turn, where) for turn in value):
        if str(turn.get("from")).strip().lower() in USERS:
            return Entry(where, text=_string(turn.get("value"), "a turn's value", where))
    # Its dumps have conversations without one, which are left out with a notice.
    return Entry(where, token_ids=[])


def _fields(item: object, where: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise KVFillError(f"{where}: expected a JSON object, not {type(item).__name__}")
    try:
        return without_repeats([(key.strip().lower(), value) for key, value in item.items()])
    except ValueError as error:
        raise KVFillError(f"{where}: {error}") from None


def _string(value: object, what: str, where: str) -> str:
    if not isinstance(value, str):
        raise KVFillError(f"{where}: {what} must be a string")
    return value
