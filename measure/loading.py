"""Reads a saved result. It needs neither vLLM nor torch."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvfill.errors import KVFillError
from kvfill.measure.reports.csv_format import from_csv
from kvfill.measure.results import FORMAT_VERSION, BenchResult, CompareResult
from kvfill.text import parse_json, read_text

MAX_RESULT_BYTES = 64 << 20


def load(path: str | Path) -> BenchResult | CompareResult:
    """The JSON of `bench` or `compare`, or the CSV of `bench`, from any release up to this one."""
    path = Path(path).expanduser()
    text = read_text(path, MAX_RESULT_BYTES)
    content: Any
    if text.lstrip().startswith(("{", "[")):
        content = parse_json(text, str(path))
    else:
        content = from_csv(text, str(path))
    if not isinstance(content, dict) or not content.keys() & {"points", "runs"}:
        raise KVFillError(f"{path} is not a result of kvfill: it has neither `points` nor `runs`")
    version = content.setdefault("format_version", 1)
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise KVFillError(
            f"{path} has format version {version}, and this kvfill reads up to {FORMAT_VERSION}"
        )
    try:
        if "points" in content:
            return BenchResult.model_validate(content)
        return CompareResult.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        given = "" if isinstance(first["input"], dict | list) else f" (it is {first['input']!r})"
        field = ".".join(map(str, first["loc"]))
        raise KVFillError(f"{path}: {field}: {first['msg']}{given}") from None
