"""Reads text as people save it, and keeps it plain text when it is shown."""

import codecs
import json
import stat
from pathlib import Path
from typing import Any

from kvfill.errors import KVFillError

BOMS = [(codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]


def one_line(text: object) -> str:
    """Control characters are spelled out, so that they cannot drive a terminal."""
    words = " ".join(str(text).split())
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in words)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8, or UTF-16 with its BOM. Every kind of line end becomes a newline."""
    try:
        status = path.stat()
        with path.open("rb") as file:
            # A pipe has no size to go by.
            too_large = stat.S_ISREG(status.st_mode) and status.st_size > max_bytes
            data = b"" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise KVFillError(f"cannot read {path}: {error.strerror}") from None
    if too_large or len(data) > max_bytes:
        raise KVFillError(f"{path} is too large: the limit is {max_bytes >> 20} MiB")
    encoding = next((name for bom, name in BOMS if data.startswith(bom)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise KVFillError(f"{path}, line {line}: not {encoding} text; save it as UTF-8") from None
    if "\0" in text:
        raise KVFillError(f"{path} is not UTF-8 text: it holds NUL bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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


def size_text(num_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if num_bytes < 1024:
            return f"{num_bytes:.4g} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:.4g} TiB"
