"""Which files of a folder are read, and the rows of each."""

import re
from collections.abc import Iterator
from pathlib import Path

from kvfill.errors import KVFillError
from kvfill.measure.inputs.formats import format_of
from kvfill.measure.inputs.json_records import read_json, read_json_lines
from kvfill.measure.inputs.rows import Rows, batches_of, fields_of, gives_input
from kvfill.measure.inputs.source import MAX_BYTES, ByteBudget, Source, open_source
from kvfill.measure.inputs.tables import read_csv, read_parquet, read_tsv
from kvfill.measure.prompt_options import Format, PromptOptions

# What a downloaded data set holds beside its shards.
SIDE_FILES = re.compile(r"(?i)(readme|licen[cs]e|notice)(\.\w+)?|_\w+|dataset_(infos?|dict)\.json")


def rows_in(source: Source, found: Format, options: PromptOptions) -> Iterator[Rows]:
    if found in ("json", "jsonl"):
        read = read_json if found == "json" else read_json_lines
        return batches_of(read(source, options), source, options)
    return {"csv": read_csv, "tsv": read_tsv, "parquet": read_parquet}[found](source, options)


def files_in(folder: Path, options: PromptOptions) -> tuple[dict[Path, Format | None], list[Path]]:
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
        with open_source(path, ByteBudget(path, MAX_BYTES)) as source:
            if source.first_bytes:
                formats[path] = format_of(source, options)
    data = [path for path in formats if not SIDE_FILES.fullmatch(path.name)]
    texts = [path for path in data if formats[path] == "text"]
    taken = [path for path in data if formats[path] != "text"]
    if wanted:
        taken = [path for path in data if formats[path] == wanted] or data
    elif texts or not taken:
        # A tree of source code has files such as package.json.
        shard = next((path for path in taken if _has_prompt(path, formats[path], options)), None)
        if shard:
            raise KVFillError(
                f"{folder} holds both records, as in {shard.name}, and prose, as in "
                f"{texts[0].name}; choose with --prompt-format {formats[shard]} or text"
            )
        taken = [path for path in formats if formats[path] == "text"]
    files: dict[Path, Format | None] = {path: wanted or formats[path] for path in taken}
    return files, [path for path in formats if path not in files]


def _has_prompt(path: Path, found: Format, options: PromptOptions) -> bool:
    """Any format but JSON is a shard, though it may be a broken one."""
    if found != "json":
        return True
    try:
        with open_source(path, ByteBudget(path, MAX_BYTES)) as source:
            _, first = next(read_json(source, options), ("", None))
    except KVFillError:
        return False
    return isinstance(first, dict) and gives_input(fields_of([first]), options)
