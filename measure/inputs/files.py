"""Reads a file, a pipe or a folder of prompts, only as far as they are asked for.

Nothing here needs a model, vLLM or torch.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from kvfill.errors import KVFillError
from kvfill.measure.inputs.formats import format_of
from kvfill.measure.inputs.json_records import read_json, read_json_lines
from kvfill.measure.inputs.records import Entry, RecordReader
from kvfill.measure.inputs.source import (
    MAX_BYTES,
    MAX_RECORD_CHARS,
    Budget,
    Source,
    open_source,
    too_large,
)
from kvfill.measure.inputs.tables import read_csv, read_parquet, read_tsv
from kvfill.measure.prompt_options import FORMAT_NAMES, Format, PromptOptions
from kvfill.text import counted

MAX_PROMPTS = 5_000_000
MAX_NAMED = 4  # fields of the input, where records differ
# Running text is read in pieces of up to this many characters, which end with a line.
PIECE_CHARS = 1 << 20
MARKUP_SUFFIXES = (".yaml", ".yml", ".xml", ".toml")
# What a downloaded data set holds beside its shards.
SIDE_FILES = re.compile(r"(?i)(readme|licen[cs]e|notice)(\.\w+)?|_\w+|dataset_(infos?|dict)\.json")


def _read_pieces(source: Source, reader: RecordReader) -> Iterator[Entry]:
    text, has_words = "", False
    for chunk in source.chunks():
        text += chunk
        has_words = has_words or bool(chunk.strip())
        while len(text) > PIECE_CHARS:
            stop = text.rfind("\n", 0, PIECE_CHARS) + 1 or PIECE_CHARS
            if has_words:
                yield Entry(str(source.path), text=text[:stop])
            text = text[stop:]
    if has_words:
        yield Entry(str(source.path), text=text)


READERS: dict[Format, Callable[[Source, RecordReader], Iterator[Entry]]] = {
    "jsonl": read_json_lines,
    "json": read_json,
    "csv": read_csv,
    "tsv": read_tsv,
    "parquet": read_parquet,
    "text": _read_pieces,
}


class PromptFile:
    """It can be read once, through one of `entries`, `texts` and `count`."""

    def __init__(self, path: Path, options: PromptOptions, count: int | None) -> None:
        self.path, self._options = path, options
        self._formats: dict[Format, None] = {}
        self._reader = RecordReader(options)
        self.clock = self._reader.clock
        self._files: dict[Path, Format | None] = {path: options.prompt_format}
        self._left_out: list[Path] = []
        if path.is_dir():
            self._files, self._left_out = _files_in(path, options)
        if count is None and sum(f.stat().st_size for f in self._files if f.is_file()) > MAX_BYTES:
            raise too_large(path)
        found = self._read()
        if not (first := next(found, None)):
            raise KVFillError(f"{path} holds no prompt")
        self._found = itertools.chain([first], found)
        self.format = next(iter(self._formats))
        self.is_corpus = self.format == "text"  # running text, which `--context` cuts into prompts
        self.is_trace = first.is_length_only

    @property
    def entries(self) -> Iterator[Entry]:
        """Of running text, each is a whole file."""
        return itertools.starmap(_joined, self.texts()) if self.is_corpus else self._found

    def texts(self) -> Iterator[tuple[str, Iterator[str]]]:
        """Each file of running text, with its pieces."""
        for where, pieces in itertools.groupby(self._found, lambda piece: piece.where):
            yield where, (piece.text or "" for piece in pieces)

    def count(self) -> int:
        return sum(1 for _ in (self.texts() if self.is_corpus else self._found))

    def require_text(self) -> None:
        if self.is_trace:
            raise KVFillError(
                f"{self.path} is a trace: it holds lengths, and no text to prefill. "
                "`kvfill bench --prompts` can measure it"
            )

    def summary(self, count: int) -> str:
        """What it was taken for, once `count` prompts have been read."""
        found = f"the lengths of {counted(count, 'request')}"
        line = f"Read {found if self.is_trace else counted(count, 'prompt')} from {self.path} as "
        line += " and ".join(FORMAT_NAMES[each] for each in self._formats)
        if self._left_out:
            first = self._left_out[0].relative_to(self.path)
            line += f", and left out {counted(len(self._left_out), 'other file')}, first {first}"
        return f"{line}. {self._fields_used()}".strip()

    def _fields_used(self) -> str:
        reader, clock = self._reader, self.clock
        if not reader.inputs:
            return ""
        sums = [" + ".join(f"`{name}`" for name in names) for names in reader.inputs]
        parts, missing = [f"Input is {' or '.join(sums[:MAX_NAMED])}"], []
        if reader.outputs:
            parts.append(f"output is {' or '.join(f'`{name}`' for name in reader.outputs)}")
        else:
            missing.append("output")
        if clock.field:
            unit = f", {clock.unit.words}" if clock.unit and not clock.fault else ""
            parts.append(f"time is `{clock.field}`{unit}")
        else:
            missing.append("time")
        if reader.has_delays:
            parts.append("a turn with a `delay` follows its session's previous one")
        words = f"{'; '.join(parts)}."
        if missing:
            flags = ", ".join(f"--{role}-field" for role in missing)
            words += f" No field was found for {' or '.join(missing)} ({flags})."
        if clock.question:
            words += f" The times cannot be used: {clock.question}."
        return words

    def _read(self) -> Iterator[Entry]:
        budget, numbers = Budget(self.path, MAX_BYTES), itertools.count(1)
        for path, known in self._files.items():
            with open_source(path, budget) as source:
                found = known or _format_of_lone_file(source, self._options)
                for entry in READERS[found](source, self._reader):
                    if next(numbers) > MAX_PROMPTS:
                        raise KVFillError(
                            f"{self.path} holds too many prompts: the limit is {MAX_PROMPTS:,}; "
                            "--count reads only its start"
                        )
                    self._formats[found] = None
                    yield entry


def read_prompt_file(
    path: Path, options: PromptOptions | None = None, count: int | None = None
) -> PromptFile:
    """The first prompt is read at once, so that a mistake shows before a model is loaded.

    `count` is the most that will be taken. With one, a file over the limit of size can be used.
    """
    return PromptFile(path.expanduser(), options or PromptOptions(), count)


def _joined(where: str, pieces: Iterator[str]) -> Entry:
    """What is past the limit is longer than any model's context, so it is cut or refused anyway."""
    return Entry(where, text="".join(itertools.islice(pieces, MAX_RECORD_CHARS // PIECE_CHARS)))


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


def _files_in(folder: Path, options: PromptOptions) -> tuple[dict[Path, Format | None], list[Path]]:
    """Its shards or else its prose, with their formats, and the files that are left out."""
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    ]
    wanted = options.prompt_format
    if wanted == "text":
        return dict.fromkeys(paths, wanted), []
    formats: dict[Path, Format] = {}
    for path in paths:
        with open_source(path, Budget(path, MAX_BYTES)) as source:
            if source.first_bytes:
                formats[path] = format_of(source, options)
    data = [path for path in formats if not SIDE_FILES.fullmatch(path.name)]
    texts = [path for path in data if formats[path] == "text"]
    taken = [path for path in data if formats[path] != "text"]
    if wanted:
        taken = [path for path in data if formats[path] == wanted] or data
    elif texts or not taken:
        # A tree of source code has files such as package.json.
        if shard := next(
            (path for path in taken if _has_prompt(path, formats[path], options)), None
        ):
            raise KVFillError(
                f"{folder} holds both records, as in {shard.name}, and prose, as in "
                f"{texts[0].name}; choose with --prompt-format {formats[shard]} or text"
            )
        taken = [path for path in formats if formats[path] == "text"]
    files: dict[Path, Format | None] = {path: wanted or formats[path] for path in taken}
    return files, [path for path in formats if path not in files]


def _has_prompt(path: Path, found: Format, options: PromptOptions) -> bool:
    try:
        with open_source(path, Budget(path, MAX_BYTES)) as source:
            first = next(READERS[found](source, RecordReader(options)), None)
    except KVFillError:
        return found != "json"  # Any other format is a shard, though a broken one.
    return first is not None and (found != "json" or first.field is not None)
