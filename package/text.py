"""Reads text as people save it, and keeps it plain text when it is shown."""

import io
import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvfill.errors import KVFillError

MAX_FIELD_DEPTH = 4


def one_line(text: object) -> str:
    """Control characters are spelled out, so that they cannot drive a terminal."""
    words = " ".join(str(text).split())
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in words)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def as_text(source: io.BufferedIOBase, first_bytes: bytes) -> io.TextIOWrapper:
    """UTF-8, or what its BOM says. Every kind of line end becomes a newline."""
    return io.TextIOWrapper(source, json.detect_encoding(first_bytes))  # type: ignore[arg-type]


def not_text(path: Path, error: UnicodeDecodeError) -> KVFillError:
    return KVFillError(f"{path} is not {error.encoding} text; save it as UTF-8")


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise KVFillError(f"{path} is too large: the limit is {max_bytes >> 20} MiB")
        return as_text(io.BytesIO(data), data).read()
    except OSError as error:
        raise KVFillError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise not_text(path, error) from None


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        problem = f"not valid JSON at {line}column {error.colno}: {error.msg}"
    except RecursionError:
        problem = "nested too deeply"
    except ValueError as error:
        problem = str(error)
    raise KVFillError(f"{where}: {problem}")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise ValueError(f"the key {key!r} is given twice")
        unique[key] = value
    return unique


def first_problem(error: ValidationError, with_field: bool = True) -> str:
    """One of pydantic's complaints, without the dump that it wraps around them."""
    return problem_text(error.errors()[0], with_field)


def problem_text(problem: Mapping[str, Any], with_field: bool = True) -> str:
    """An item of a `ValidationError`'s `errors()`: the field, its fault and what it holds."""
    words: str = problem["msg"].removeprefix("Value error, ")
    if not (with_field and problem["loc"]):
        return words
    field, given = ".".join(map(str, problem["loc"][:MAX_FIELD_DEPTH])), problem["input"]
    if problem["type"] == "missing":
        return f"{field!r} is required"
    shown = "null" if given is None else reprlib.repr(given)
    if words.startswith("Input should "):
        return f"{field!r} {words.removeprefix('Input ')}, not {shown}"
    said = f"{field}: {words}"
    return said if isinstance(given, dict | list) else f"{said} (it is {shown})"


def size_text(num_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if num_bytes < 1024:
            return f"{num_bytes:.4g} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:.4g} TiB"
