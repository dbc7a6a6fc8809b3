"""Tells a file's format by its name and its start."""

import json
import re

from kvfill.errors import KVFillError
from kvfill.measure.inputs.source import HEAD_CHARS, Source
from kvfill.measure.inputs.tables import DELIMITERS, find_header, first_rows
from kvfill.measure.prompt_options import Format, PromptOptions

PARQUET_MAGIC = b"PAR1"
UNREAD = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file; save it as CSV or text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through `zstd -dc`",
    b"\xfd7zXZ": "compressed with xz; pipe it through `xz -dc`",
    b"BZh91AY&": "compressed with bzip2; pipe it through `bzip2 -dc`",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream; save it as Parquet",
    b"%PDF-": "a PDF; save it as text",
}
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
# Not "[1] A footnote", "[Illustration]" or "{{ a template }}". Python's quotes get JSON's error.
JSON_START = re.compile(r"""(\[\s*)*(\{\s*["'}]|\[\s*(["']|\[\s*\d|[\d\s,]*\]\s*\Z))""")
COLUMN_NAME = re.compile(r"[^\W\d][\w.-]{0,30}( \w{1,20})?")
TITLE = re.compile(r"(?!Prompt)[A-Z].*")  # of prose, such as "Instruction"
SAMPLE_ROWS = 20


def format_of(source: Source, options: PromptOptions) -> Format:
    if source.first_bytes.startswith(PARQUET_MAGIC) or source.suffix == ".parquet":
        return "parquet"
    for magic, what in UNREAD.items():
        if source.first_bytes.startswith(magic):
            raise KVFillError(f"{source.path} is {what}")
    if found := _json_format(source):
        return found
    if source.suffix in (".csv", ".tsv"):
        return "csv" if source.suffix == ".csv" else "tsv"
    if delimiter := _delimiter_of(source, options):
        return "tsv" if delimiter == "\t" else "csv"
    return "text"


def _json_format(source: Source) -> Format | None:
    start = source.head.lstrip()
    lines = start.split("\n")
    if len(source.head) == HEAD_CHARS:
        lines.pop()  # It is cut.
    lines = [line for line in lines if line.strip()][:SAMPLE_ROWS]
    types = [_json_type(line) for line in lines]
    named_lines = source.suffix in JSON_LINES_SUFFIXES
    if len(types) > 1 and (types[0] is dict or types[:2] == [list, list]):
        return "jsonl"
    if named_lines and not start.startswith("[") and lines[:1] != ["{"]:
        return "jsonl"
    if source.suffix in (".csv", ".tsv"):
        return "json" if JSON_START.match(start) else None
    if len(types) > 1 and set(types) == {str}:
        return "jsonl"
    if named_lines or source.suffix == ".json" or JSON_START.match(start):
        return "json"
    return "jsonl" if 2 * types.count(dict) > len(types) else None  # under a title or a comment


def _json_type(line: str) -> type | None:
    try:
        value = json.loads(line.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return None
    return type(value) if isinstance(value, dict | list | str) else None


def _delimiter_of(source: Source, options: PromptOptions) -> str | None:
    """Of a table that has no name to say so: a row of column names, and rows as wide below it."""
    header = find_header(source.head, options)
    first_line = source.head.lstrip("\n").partition("\n")[0]
    if header and header.cells == [first_line.strip('"')] and not TITLE.fullmatch(first_line):
        raise KVFillError(
            f"{source.path} could be a table with the one column {header.cells[0]!r}, or prose; "
            "say which with --prompt-format csv or text"
        )
    if header and header.row and header.is_padded:
        return None  # A line of prose or code that lists words, of which one is "text".
    for delimiter in header.delimiter if header else DELIMITERS:
        rows = first_rows(source.head, delimiter, SAMPLE_ROWS)[header.row if header else 0 :]
        if len(source.head) == HEAD_CHARS and 2 < len(rows) < SAMPLE_ROWS:
            rows.pop()  # It is cut.
        names, *rows = [row for row in rows if row] or [[]]
        # Code has lists with a name and a comma on each line. pandas leaves its index unnamed.
        if not rows or len(names) < 2 or not any(names[1:]):
            continue
        is_even = all(len(row) == len(names) for row in rows)
        # Prose has a space after its commas.
        is_plain = f"{delimiter} " not in first_line and all(map(COLUMN_NAME.fullmatch, names))
        if (is_even or is_plain) if header else (is_even and is_plain and len(rows) > 1):
            return delimiter
    return None
