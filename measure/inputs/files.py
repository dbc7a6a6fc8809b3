"""Reads a file, a pipe or a folder of prompts, only as far as they are asked for.

Nothing here needs a model, vLLM or torch.
"""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from kvfill.errors import KVFillError
from kvfill.measure.inputs.columns import Columns
from kvfill.measure.inputs.contents import Prompt, prompt_in
from kvfill.measure.inputs.fields import PLACEHOLDERS, TEXTS, key_of, no_prompt_field, terms_of
from kvfill.measure.inputs.folders import files_in, rows_in
from kvfill.measure.inputs.formats import format_of
from kvfill.measure.inputs.mapping import chosen_by_period
from kvfill.measure.inputs.rows import Rows, as_array, as_words, gives_input
from kvfill.measure.inputs.selection import OnlyFilter
from kvfill.measure.inputs.shapes import input_keys
from kvfill.measure.inputs.source import (
    BLOCK_CHARS,
    MAX_BYTES,
    MAX_RECORD_CHARS,
    MAX_ROWS,
    ByteBudget,
    Source,
    open_source,
    too_large,
    too_many_rows,
)
from kvfill.measure.inputs.tables import parquet_rows
from kvfill.measure.prompt_options import FORMAT_NAMES, Format, PromptOptions
from kvfill.text import counted

MAX_PROMPTS = 5_000_000  # with text
MARKUP_SUFFIXES = (".yaml", ".yml", ".xml", ".toml")
# A log may begin with so many batches of other events.
BATCHES_AHEAD = 16
DIGITS = re.compile(r"-?\d[\d.,' \xa0]*(e\+?\d+)?", re.IGNORECASE)


class PromptFile:
    """It can be read once, through one of `rows`, `prompts` and `texts`."""

    def __init__(
        self, path: Path, options: PromptOptions, count: int | None, warm_up: float
    ) -> None:
        self.path, self.options, self.count, self.warm_up = path, options, count, warm_up
        self._formats: dict[Format, None] = {}
        self._files: dict[Path, Format | None] = {path: options.prompt_format}
        self._other_files: list[Path] = []
        if path.is_dir():
            self._files, self._other_files = files_in(path, options)
        if count is None and sum(f.stat().st_size for f in self._files if f.is_file()) > MAX_BYTES:
            raise too_large(path)
        self._only = OnlyFilter(options)
        self.left_out = self._only.left_out
        self.text_field: str | None = None  # once a prompt has been read
        self.needs_tokenizer = False  # whether one that has been read does
        self._rows = self._read()
        ahead = self._look_ahead()
        self._rows = itertools.chain(ahead, self._rows)
        self.format = next(iter(self._formats))
        self.is_corpus = self.format == "text"  # running text, which `--context` cuts into prompts
        # Counts win over text, which a log may have cut or redacted.
        self.is_trace = not self.is_corpus and has_counts(ahead[-1], options)
        self._has_text = not self.is_trace or any(_has_text(rows, options) for rows in ahead)

    def rows(self) -> Iterator[Rows]:
        """Those that `--only` chooses. Of running text, each is a whole file."""
        if not self.is_corpus:
            return self._rows
        # What is past the limit is longer than any model's context, so it would be cut or refused.
        most = MAX_RECORD_CHARS // BLOCK_CHARS
        return (
            Rows.of(where, [("", {"text": "".join(itertools.islice(pieces, most))})])
            for where, pieces in self.texts()
        )

    def text_rows(self) -> Iterator[Rows]:
        """Those that are in the period too, which each batch settles by itself."""
        total = 0
        for rows in self.rows():
            if self.options.has_period:
                rows = self._in_period(rows)
            total += len(rows)
            if total > MAX_PROMPTS:
                raise too_many_rows(self.path, MAX_PROMPTS)
            yield rows

    def prompts(self) -> Iterator[Prompt]:
        return itertools.chain.from_iterable(map(self.prompts_in, self.text_rows()))

    def prompts_in(self, rows: Rows) -> Iterator[Prompt]:
        for where, record in rows.records():
            prompt = prompt_in(record, where, self.options, rows.are_cells)
            self.text_field = self.text_field or (None if self.is_corpus else prompt.field)
            self.needs_tokenizer |= prompt.token_ids is None
            yield prompt

    def texts(self) -> Iterator[tuple[str, Iterator[str]]]:
        """Each file of running text, with its pieces."""
        for where, pieces in itertools.groupby(self._rows, lambda piece: piece.origin):
            yield where, (piece.fields["text"][0] for piece in pieces)

    def require_text(self) -> None:
        if not self._has_text:
            raise KVFillError(
                f"{self.path} is a trace: it holds lengths, and no text to prefill. "
                "`kvfill bench --prompts` can measure it"
            )

    def summary(self, count: int, fields_used: str | None = None) -> str:
        """What it was taken for, once `count` prompts have been read."""
        found = counted(count, "prompt")
        if fields_used is None:
            fields_used = f"Input is `{self.text_field}`." if self.text_field else ""
        elif self.is_trace:
            found = f"the lengths of {counted(count, 'request')}"
        line = f"Read {found} from {self.path} as "
        line += " and ".join(FORMAT_NAMES[each] for each in self._formats)
        if self._other_files:
            first = self._other_files[0].relative_to(self.path)
            line += f", and left out {counted(len(self._other_files), 'other file')}, first {first}"
        return f"{line}. {fields_used}".strip()

    def _look_ahead(self) -> list[Rows]:
        """Up to the first batch that shows what the file holds, so that a mistake shows at once."""
        ahead: list[Rows] = []
        for rows in itertools.islice(self._rows, BATCHES_AHEAD):
            ahead.append(rows)
            # A failed call has its text, and fields for counts that it left empty.
            is_data_set = self.options.prompt_field or not input_keys(rows.names)
            if has_counts(rows, self.options) or (is_data_set and _has_text(rows, self.options)):
                return ahead
        if not ahead:
            raise self._only.found_nothing(self.path)
        if not any(gives_input(rows.fields, self.options) for rows in ahead):
            raise no_prompt_field(ahead[0].where(0), self.options.prompt_field, ahead[0].fields)
        return ahead

    def _in_period(self, rows: Rows) -> Rows:
        columns = Columns(self.options)
        columns.add(rows)
        chosen = chosen_by_period(columns, self.options, self.path, self.warm_up)
        self.left_out.extend(chosen.left_out)
        return rows.take(chosen.kept)

    def _read(self) -> Iterator[Rows]:
        budget, options = ByteBudget(self.path, MAX_BYTES), self.options
        for path, known in self._files.items():
            with open_source(path, budget) as source:
                found = known or _format_of_lone_file(source, options)
                if self.count is None and not options.only and _lines_in(source, found) > MAX_ROWS:
                    raise too_many_rows(self.path)
                for rows in _pieces(source) if found == "text" else rows_in(source, found, options):
                    self._formats[found] = None
                    chosen = self._only.chosen(rows)
                    if len(chosen):
                        yield chosen


def read_prompt_file(
    path: Path, options: PromptOptions | None = None, count: int | None = None, warm_up: float = 0.0
) -> PromptFile:
    """Its start is read at once, so that a mistake shows before a model is loaded.

    `count` is the most that will be taken. With one, a file over the limit of size can be used.
    Without one, `warm_up` seconds before --since are read too.
    """
    return PromptFile(
        path.expanduser(), options or PromptOptions(), count, 0.0 if count else warm_up
    )


def _pieces(source: Source) -> Iterator[Rows]:
    for block in itertools.dropwhile(lambda block: not block.strip(), source.blocks()):
        yield Rows.of(str(source.path), [("", {"text": block})])


def _lines_in(source: Source, found: Format) -> int:
    """Where that is quick to tell and could be over the limit; else 0."""
    path = source.path
    if not path.is_file() or source.is_packed or found in ("json", "text"):
        return 0
    if found == "parquet":
        return parquet_rows(path)
    if source.head.count("\n") * path.stat().st_size <= MAX_ROWS * len(source.head):
        return 0
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(partial(file.read, 1 << 24), b"")) - 1


def has_counts(rows: Rows, options: PromptOptions) -> bool:
    """A column of questions may have one that is only a number, and a data set's counts be 0."""
    terms = [key_of(term) for term in terms_of(options.prompt_field)]
    if len(terms) > 1:
        return terms[0] in rows.names
    keys = [key for key in terms if key in rows.names] if terms else input_keys(rows.names)
    for key in keys:
        words = as_words(as_array(rows.values(key))).drop_null().to_pylist()
        words = [word for word in words if word.lower() not in PLACEHOLDERS]
        numbers = list(filter(DIGITS.fullmatch, words))
        if 2 * len(numbers) > len(words) and (
            set(numbers) != {"0"} or not _has_text(rows, options)
        ):
            return True
    return False


def _has_text(rows: Rows, options: PromptOptions) -> bool:
    names = [options.prompt_field] if options.prompt_field else TEXTS.split()
    for key in (key for key in map(key_of, names) if key in rows.names):
        words = as_words(as_array(rows.values(key))).drop_null().to_pylist()
        if not all(DIGITS.fullmatch(word) or word.lower() in PLACEHOLDERS for word in words):
            return True
    return False


def _format_of_lone_file(source: Source, options: PromptOptions) -> Format:
    found = format_of(source, options)
    if found == "text" and source.suffix in MARKUP_SUFFIXES:
        raise KVFillError(
            f"{source.path} is {source.suffix[1:].upper()}, which is not read for prompts; "
            "save it as JSON, or give --prompt-format text to take it as prose"
        )
    if found == "text" and options.prompt_field and source.head.strip():
        raise KVFillError(
            f"{source.path} looks like prose, which has no field {options.prompt_field!r}; "
            "say what it is with --prompt-format"
        )
    return found
