"""The rows of CSV, TSV and Parquet, one at a time."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from kvfill.errors import KVFillError
from kvfill.measure.inputs.fields import field_name, is_prompt_field, no_prompt_field
from kvfill.measure.inputs.records import Entry, RecordReader
from kvfill.measure.inputs.source import MAX_RECORD_CHARS, Source, too_long
from kvfill.measure.prompt_options import PromptOptions

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 10
PARQUET_BATCH_ROWS = 64
TOTALS = ("total", "grand total", "grand_total", "sum")


class Header(NamedTuple):
    cells: list[str]
    row: int  # how many rows stand above it
    delimiter: str
    is_padded: bool  # with a space after each delimiter


def first_rows(head: str, delimiter: str, count: int) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += itertools.islice(
            _reader(io.StringIO(head), delimiter, skipinitialspace=True), count
        )
    return rows


def find_header(head: str, options: PromptOptions, delimiters: str = DELIMITERS) -> Header | None:
    """The first row that names a prompt's column. Spreadsheets often have a title above it."""
    found = [
        Header(cells, row, delimiter, False)
        for delimiter in delimiters
        for row, cells in enumerate(first_rows(head, delimiter, MAX_TITLE_ROWS + 1))
        if any(is_prompt_field(cell, options) for cell in cells)
    ]
    if not found:
        return None
    header = min(found, key=lambda header: (header.row, -len(header.cells)))
    as_written = next(
        itertools.islice(_reader(io.StringIO(head), header.delimiter), header.row, None)
    )
    return header._replace(is_padded=as_written[1:] != header.cells[1:])


def read_csv(source: Source, reader: RecordReader) -> Iterator[Entry]:
    return _read_rows(source, reader, DELIMITERS)


def read_tsv(source: Source, reader: RecordReader) -> Iterator[Entry]:
    return _read_rows(source, reader, f"\t{DELIMITERS}")


def _read_rows(source: Source, reader: RecordReader, delimiters: str) -> Iterator[Entry]:
    options = reader.options
    if not source.head.strip():
        return
    if not (header := find_header(source.head, options, delimiters)):
        first_line = source.head.strip().partition("\n")[0]
        cells = [cell.strip(' "') for cell in re.split(f"[{DELIMITERS}]", first_line)]
        raise no_prompt_field(f"{source.path}, its header", cells, options)
    names = [field_name(cell) for cell in header.cells]
    for name, count in Counter(names).items():
        if count > 1 and reader.uses(name):
            raise KVFillError(f"{source.path}: the column {name!r} is given twice")
    width = max(index for index, name in enumerate(names, 1) if name)
    rows = _reader(source.lines(), header.delimiter, skipinitialspace=header.is_padded, strict=True)
    where = f"{source.path}, line 1"
    try:
        for number, cells in enumerate(rows):
            is_header = [cell.removeprefix("\ufeff") for cell in cells] == header.cells
            if number > header.row and not is_header and "".join(cells).strip():
                if "".join(cells[width:]).strip():
                    raise KVFillError(
                        f"{where}: {len(cells)} cells under a header of {width}; "
                        f"put text that holds {header.delimiter!r} in double quotes"
                    )
                yield _entry_of_row(names, cells, where, reader)
            where = f"{source.path}, line {rows.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(where) from None
        raise KVFillError(
            f'{where}: {error}; a cell that opens with " must close with it, and double any within'
        ) from None


def _entry_of_row(names: list[str], cells: list[str], where: str, reader: RecordReader) -> Entry:
    row = {name: cell or None for name, cell in itertools.zip_longest(names, cells) if name}
    [entry] = reader.entries(row, where, is_row=True)
    # It would be taken for one very long request.
    if entry.is_length_only and cells[0].strip().lower() in TOTALS:
        raise KVFillError(f"{where}: a row of totals is no request; delete it")
    return entry


def _reader(lines: Iterable[str], delimiter: str, **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    return csv.reader(lines, delimiter=delimiter, **dialect)


def read_parquet(source: Source, reader: RecordReader) -> Iterator[Entry]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise KVFillError(
            f"{source.path} is Parquet, which needs pyarrow: pip install 'kvfill[parquet]'"
        ) from None
    if not source.path.is_file():
        raise KVFillError(f"{source.path}: Parquet is read from its end, so it cannot be piped")
    try:
        # With a buffer, a row group is not read whole.
        file = pyarrow.parquet.ParquetFile(source.file, buffer_size=1 << 20, pre_buffer=False)
        numbers = itertools.count(1)
        for batch in file.iter_batches(PARQUET_BATCH_ROWS, use_threads=False):
            source.budget.spend(batch.nbytes)
            for index in range(len(batch)) if batch.nbytes > MAX_RECORD_CHARS else ():
                if batch.slice(index, 1).nbytes > MAX_RECORD_CHARS:
                    raise too_long(f"{source.path}, row {next(numbers) + index}")
            for row, number in zip(batch.to_pylist(), numbers, strict=False):
                record = {name: _without_nulls(value) for name, value in row.items()}
                yield from reader.entries(record, f"{source.path}, row {number}")
    except pyarrow.ArrowException as error:
        raise KVFillError(f"{source.path} is not valid Parquet: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_nulls(each) for each in value]
    return value
