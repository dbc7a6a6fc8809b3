"""Reads a saved result. It needs neither vLLM nor torch."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvfill.errors import KVFillError
from kvfill.measure.results.models import FORMAT_VERSION, BenchResult, CompareResult
from kvfill.measure.sizing.result import Measured, SizeResult
from kvfill.measure.sweep.csv import from_csv
from kvfill.text import first_problem, parse_json, read_text

MAX_RESULT_BYTES = 64 << 20


def load_sweep(given: str | Path | BenchResult) -> BenchResult:
    if not isinstance(result := load_comparable(given), BenchResult):
        raise KVFillError(f"{given} is a result of `size`, and one of `bench` is needed")
    return result


def load_comparable(given: str | Path | BenchResult | SizeResult) -> BenchResult | SizeResult:
    """One whose numbers can be divided by, and drawn on logarithmic axes."""
    result = given if isinstance(given, BenchResult | SizeResult) else load(given)
    name = "the result" if given is result else given
    if isinstance(result, CompareResult):
        raise KVFillError(f"{name} is a result of `compare`, and one of `bench` is needed")
    for point in result.points if isinstance(result, BenchResult) else ():
        times = [point.tpot_ms_mean, point.percentile_ms, point.percentile_ms_low]
        times += [point.percentile_ms_high, point.tpot_ms_high, *point.repeat_tpot_ms]
        times += [*point.repeat_tpot_ms_mean, *point.repeat_percentile_ms]
        known = (time for time in times if time is not None)
        if min(point.context, point.batch, point.tpot_ms, *known) <= 0:
            raise KVFillError(f"{name}: a point's context, batch and times must be above 0")
    return result


def load(path: str | Path) -> Measured:
    """The JSON of a measurement, or the CSV of `bench`, from any release up to this one."""
    path = Path(path).expanduser()
    text = read_text(path, MAX_RESULT_BYTES)
    content: Any
    if text.lstrip().startswith(("{", "[")):
        content = parse_json(text, str(path))
    else:
        content = from_csv(text, str(path))
    if not isinstance(content, dict) or not content.keys() & {"points", "runs", "trials"}:
        raise KVFillError(
            f"{path} is not a result of kvfill: it has no `points`, `runs` or `trials`"
        )
    version = content.setdefault("format_version", 1)
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise KVFillError(
            f"{path} has format version {version}, and this kvfill reads up to {FORMAT_VERSION}"
        )
    try:
        if "points" in content:
            return BenchResult.model_validate(content)
        if "trials" in content:
            return SizeResult.model_validate(content)
        return CompareResult.model_validate(content)
    except ValidationError as error:
        raise KVFillError(f"{path}: {first_problem(error)}") from None
