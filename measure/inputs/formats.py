"""Tells a file's format by its suffix or, if that says nothing, by its start."""

import json
import re

from kvfill.errors import KVFillError
from kvfill.measure.inputs.source import Source
from kvfill.measure.inputs.tables import DELIMITERS, find_header, first_rows
from kvfill.measure.prompt_options import Format, PromptOptions

SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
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
# Not "[1] A footnote", "[Illustration]" or "{{ a template }}". Python's quotes get JSON's error.
JSON_START = re.compile(r"""\s*(\[\s*)*(\{\s*["'}]|\[\s*(["']|\[\s*\d|[\d\s,]*\]\s*\Z))""")
COLUMN_NAME = re.compile(r"[^\W\d][\w.-]{0,30}( \w{1,20})?")
ENDS_WITH_OBJECT = re.compile(r'^[^{]{0,200}\{\s*"\w+":.*\}\s*$')
SAMPLE_LINES, SAMPLE_ROWS = 20, 3


def format_of(source: Source, options: PromptOptions) -> Format:
    for magic, what in UNREAD.items():
        if source.first_bytes.startswith(magic):
            raise KVFillError(f"{source.path} is {what}")
    if source.first_bytes.startswith(PARQUET_MAGIC):
        return "parquet"
    named = SUFFIXES.get(source.suffix)
    if named and named not in ("json", "jsonl"):
        return named
    # People give either of JSON's two suffixes to either kind.
    lines = re.findall(r"\S.*", source.head)[:SAMPLE_LINES]
    types = [_json_type(line) for line in lines[:2]]
    if len(types) > 1 and (types[0] is dict or types in ([list, list], [str, str])):
        return "jsonl"
    is_one_value = source.head.lstrip().startswith("[") or lines[:1] == ["{"]
    if named == "jsonl" and not is_one_value:
        return "jsonl"
    if named or JSON_START.match(source.head):
        return "json"
    if 2 * sum(bool(ENDS_WITH_OBJECT.search(line)) for line in lines) > len(lines) > 1:
        return "jsonl"  # A log is no prose, so its other lines are to be named.
    return _table_format(source, options) or "text"


def _json_type(line: str) -> type | None:
    try:
        return type(json.loads(line))
    except (ValueError, RecursionError):
        return None


def _table_format(source: Source, options: PromptOptions) -> Format | None:
    """A table has a row of column names, and rows as wide below it."""
    header = find_header(source.head, options)
    first_line = source.head.lstrip("\n").partition("\n")[0]
    # A capital makes it the title of some prose, such as "Instruction".
    if header and header.cells == [first_line] and re.match("[a-z]|Prompt", first_line):
        raise KVFillError(
            f"{source.path} could be a table with the one column {first_line!r}, or prose; "
            "say which with --prompt-format csv or text"
        )
    if header and header.row and header.is_padded:
        return None  # A line of prose or code that lists words, of which one is "text".
    for delimiter in header.delimiter if header else DELIMITERS:
        top = header.row if header else 0
        rows = [row for row in first_rows(source.head, delimiter, top + SAMPLE_ROWS)[top:] if row]
        # Code has lists with a name and a comma on each line. pandas leaves its index unnamed.
        if len(rows) < 2 or not any(rows[0][1:]):
            continue
        is_even = len({len(row) for row in rows}) == 1
        # Prose has a space after its commas.
        is_plain = f"{delimiter} " not in first_line and all(map(COLUMN_NAME.fullmatch, rows[0]))
        if (is_even or is_plain) if header else (is_even and is_plain and len(rows) > 2):
            return "tsv" if delimiter == "\t" else "csv"
    return None
