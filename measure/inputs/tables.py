"""The rows of CSV, TSV and Parquet, in batches."""

import csv
import io
import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from kvfill.errors import KVFillError
from kvfill.measure.inputs.columns import ROW_OF_TOTALS, is_read
from kvfill.measure.inputs.fields import NESTS, key_of, no_prompt_field
from kvfill.measure.inputs.nested import Placed
from kvfill.measure.inputs.rows import (
    Array,
    Rows,
    as_array,
    as_bools,
    batches_of,
    fields_of,
    gives_input,
)
from kvfill.measure.inputs.shapes import input_keys
from kvfill.measure.inputs.source import MAX_RECORD_CHARS, Source, too_long
from kvfill.measure.prompt_options import PromptOptions

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 10
PARQUET_PROMPTS, PARQUET_COUNTS = 64, 8192  # the rows of a batch
USAGE = re.compile(r"usage(metadata|details)?")
TOTALS = r"(?i)^\s*((grand[ _]|sub)?totals?|sum):?\s*$"


class TableHeader(NamedTuple):
    cells: list[str]
    row: int  # how many rows stand above it
    delimiter: str
    is_padded: bool  # with a space after each delimiter


def first_rows(head: str, delimiter: str, count: int) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        reader = _reader(io.StringIO(head), delimiter, skipinitialspace=True)
        rows += itertools.islice(reader, count)
    return rows


def find_header(
    head: str, options: PromptOptions, delimiters: str = DELIMITERS
) -> TableHeader | None:
    """The first row that names a prompt's column. Spreadsheets often have a title above it."""
    found = [
        TableHeader(cells, row, delimiter, False)
        for delimiter in delimiters
        for row, cells in enumerate(first_rows(head, delimiter, MAX_TITLE_ROWS + 1))
        if _could_give_input([cell[:200] for cell in cells], options)
    ]
    if not found:
        return None
    header = min(found, key=lambda header: (header.row, -len(header.cells)))
    rows = _reader(io.StringIO(head), header.delimiter)
    as_written = next(itertools.islice(rows, header.row, None))
    return header._replace(is_padded=as_written[1:] != header.cells[1:])


def _could_give_input(names: list[str], options: PromptOptions) -> bool:
    nest = key_of(options.prompt_field or "").partition(".")[0]
    is_nested = any(key == nest or USAGE.fullmatch(key) for key in map(key_of, names) if key)
    return is_nested or gives_input(names, options)


def read_csv(
    source: Source, options: PromptOptions, delimiters: str = DELIMITERS
) -> Iterator[Rows]:
    if not source.head.strip():
        return
    header = find_header(source.head, options, delimiters)
    if not header:
        first_line = source.head.strip().partition("\n")[0]
        cells = [cell.strip(' "') for cell in re.split(f"[{DELIMITERS}]", first_line)]
        raise no_prompt_field(f"{source.path}, its header", options.prompt_field, cells)
    names = [cell.strip() for cell in header.cells]
    keys = [key_of(name) for name in names]
    for name, key in zip(names, keys, strict=True):
        if keys.count(key) > 1 and (is_read(key, options) or gives_input([name], options)):
            raise KVFillError(f"{source.path}: the column {name!r} is given twice")
    for lines, columns in _Cells(source, header).batches():
        fields = {name: cells for name, cells in zip(names, columns, strict=True) if name}
        fields |= _within_cells(fields, options)
        is_total = pc.match_substring_regex(columns[0], TOTALS)
        if pc.any(is_total).as_py():
            fields[ROW_OF_TOTALS] = is_total
        rows = Rows(f"{source.path}, line ", pa.array(lines, pa.uint32()), fields, are_cells=True)
        is_empty = reduce(pc.and_, (each.is_null() for each in columns))
        pairs = zip(columns, header.cells, strict=True)
        is_header = reduce(pc.and_, (pc.equal(cells, name) for cells, name in pairs if name))
        yield rows.take(~(as_bools(is_empty) | as_bools(is_header)))


def _within_cells(fields: dict[str, Array], options: PromptOptions) -> dict[str, Array]:
    """The fields of the objects that an export keeps as JSON in a cell, such as `usage`."""
    found: dict[str, Array] = {}
    for name, cells in fields.items():
        is_named = key_of(options.prompt_field or "").startswith(f"{key_of(name)}.")
        is_nest = is_named or re.fullmatch(NESTS, key_of(name))
        if is_nest and pc.any(pc.starts_with(cells, "{")).as_py():
            objects = [{name: _object_in(cell or "")} for cell in cells.to_pylist()]
            found |= {key: as_array(values) for key, values in fields_of(objects).items()}
    return {name: values for name, values in found.items() if name not in fields}


def _object_in(cell: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return None


def read_tsv(source: Source, options: PromptOptions) -> Iterator[Rows]:
    return read_csv(source, options, f"\t{DELIMITERS}")


class _Cells:
    """pyarrow parses each block that has one even row on each line, as nearly all of a log has.

    It can neither number lines nor take uneven rows, so Python's reader gets the other blocks.
    """

    def __init__(self, source: Source, header: TableHeader) -> None:
        self._path, self._header, self._blocks = source.path, header, source.whole_lines()
        self._lines_read = 0
        self._width = len(header.cells)

    def batches(self) -> Iterator[tuple[Any, list[Array]]]:
        """The number of each row's line, and the cells of each column."""
        # Only Python's reader tells a quote that is out of place, which matters in a prompt.
        is_log = bool(input_keys([key_of(cell) for cell in self._header.cells]))
        for number, block in enumerate(self._blocks):
            is_plain = '"' not in block or (is_log and block.count('"') % 2 == 0)
            quick = number and is_plain and not self._header.is_padded and self._by_arrow(block)
            yield quick or self._by_python(block, 0 if number else self._header.row + 1)

    def _by_arrow(self, block: str) -> tuple[Any, list[Array]] | None:
        names, data = [str(index) for index in range(self._width)], block.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._header.delimiter, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != data.count(b"\n"):
            return None
        lines = np.arange(1, len(table) + 1) + self._lines_read
        self._lines_read += len(table)
        return lines, [column.combine_chunks() for column in table.columns]

    def _by_python(self, block: str, skipped: int) -> tuple[Any, list[Array]]:
        header, waiting = self._header, deque(io.StringIO(block))

        def lines() -> Iterator[str]:
            while waiting:
                yield waiting.popleft()
                # The reader asks for more only within a quoted cell.
                waiting.extend(() if waiting else io.StringIO(next(self._blocks, "")))

        reader = _reader(lines(), header.delimiter, skipinitialspace=header.is_padded, strict=True)
        named = max(index for index, cell in enumerate(header.cells, 1) if cell)
        numbers, rows = [], []
        while waiting:
            number = self._lines_read + reader.line_num + 1
            cells = self._next_row(reader, number)
            skipped -= 1
            if skipped >= 0 or cells == header.cells or not "".join(cells).strip():
                continue
            if "".join(cells[named:]).strip():
                raise KVFillError(
                    f"{self._path}, line {number}: {len(cells)} cells under a header of {named}; "
                    f"put text that holds {header.delimiter!r} in double quotes"
                )
            numbers.append(number)
            rows.append(cells + [""] * (self._width - len(cells)))
        self._lines_read += reader.line_num
        columns = ([row[index] or None for row in rows] for index in range(self._width))
        return numbers, [pa.array(cells, pa.string()) for cells in columns]

    def _next_row(self, reader: Iterator[list[str]], number: int) -> list[str]:
        try:
            return next(reader)
        except csv.Error as error:
            where = f"{self._path}, line {number}"
            if "field limit" in str(error):
                raise too_long(where) from None
            raise KVFillError(
                f'{where}: {error}; a cell that opens with " must close with it, and double any '
                "within"
            ) from None


def _reader(lines: Iterable[str], delimiter: str, **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    return csv.reader(lines, delimiter=delimiter, **dialect)


def read_parquet(source: Source, options: PromptOptions) -> Iterator[Rows]:
    if not source.path.is_file():
        raise KVFillError(f"{source.path}: Parquet is read from its end, so it cannot be piped")
    try:
        # With a buffer, a row group is not read whole.
        file = pyarrow.parquet.ParquetFile(source.file, buffer_size=1 << 20, pre_buffer=False)
        batches = _parquet_batches(file, source)
        if any(pa.types.is_nested(field.type) for field in file.schema_arrow):
            yield from batches_of(_parquet_records(batches), source, options)
            return
        for numbers, batch in batches:
            fields = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield Rows(f"{source.path}, row ", pa.array(numbers, pa.uint32()), fields)
    except pa.ArrowException as error:
        raise KVFillError(f"{source.path} is not valid Parquet: {error}") from None


def parquet_rows(path: Path) -> int:
    with suppress(pa.ArrowException):  # Reading it will name the fault.
        return int(pyarrow.parquet.read_metadata(path).num_rows)
    return 0


def _parquet_batches(file: Any, source: Source) -> Iterator[tuple[Any, Any]]:
    is_log = input_keys([key_of(name) for name in file.schema_arrow.names])
    done = 0
    for batch in file.iter_batches(
        PARQUET_COUNTS if is_log else PARQUET_PROMPTS, use_threads=False
    ):
        source.budget.spend(batch.nbytes)
        for index in range(len(batch)) if batch.nbytes > MAX_RECORD_CHARS else ():
            if batch.slice(index, 1).nbytes > MAX_RECORD_CHARS:
                raise too_long(f"{source.path}, row {done + index + 1}")
        yield np.arange(1, len(batch) + 1) + done, batch
        done += len(batch)


def _parquet_records(batches: Iterable[tuple[Any, Any]]) -> Iterator[Placed]:
    for numbers, batch in batches:
        for number, row in zip(numbers, batch.to_pylist(), strict=True):
            yield f"row {number}", {name: _as_json(value) for name, value in row.items()}


def _as_json(value: Any) -> Any:
    """Parquet gives every object of a column the keys of all the others, and a map as pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = {str(key): each for key, each in value}
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_as_json(each) for each in value]
    return value
