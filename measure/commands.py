"""Does with any result what its command says. It needs neither vLLM nor torch."""

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, cast

from pydantic import ValidationError

from kvfill.errors import KVFillError
from kvfill.measure.comparison.command import COMPARE
from kvfill.measure.comparison.result import CompareResult
from kvfill.measure.config import SavedConfig
from kvfill.measure.results.command import Command, Comparing
from kvfill.measure.results.difference import DiffKind
from kvfill.measure.results.layout import Report, listed
from kvfill.measure.results.models import FORMAT_VERSION, Measured
from kvfill.measure.results.ranking import Ranking
from kvfill.measure.results.saving import ResultFiles, to_json
from kvfill.measure.sizing.command import SIZE
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sweep.command import BENCH
from kvfill.measure.sweep.csv import from_csv, to_csv
from kvfill.measure.sweep.result import BenchResult
from kvfill.text import first_problem, parse_json, read_text

COMMANDS: tuple[Command[Any], ...] = (BENCH, SIZE, COMPARE)
MAX_RESULT_BYTES = 64 << 20
AnyResult: TypeAlias = BenchResult | SizeResult | CompareResult


def command_of(*results: Measured) -> Command[Any]:
    found = [c for c in COMMANDS if any(isinstance(result, c.result_type) for result in results)]
    if len(found) > 1:
        names = listed([f"`{command.name}`" for command in found])
        raise KVFillError(f"results of {names} cannot be set against each other")
    return found[0]


def comparing(*results: Measured) -> Comparing[Any]:
    command = command_of(*results)
    if command.comparing is None:
        raise KVFillError(f"results of `{command.name}` cannot be set against each other")
    return command.comparing


def load(path: str | Path) -> AnyResult:
    """The JSON of a measurement, or the CSV of `bench`, from any release up to this one."""
    path = Path(path).expanduser()
    text = read_text(path, MAX_RESULT_BYTES)
    is_json = text.lstrip().startswith(("{", "["))
    content = parse_json(text, str(path)) if is_json else from_csv(text, str(path))
    kinds = [
        each.result_type for each in COMMANDS if isinstance(content, dict) and each.key in content
    ]
    if not kinds:
        raise KVFillError(
            f"{path} is not a result of kvfill: it has no `points`, `runs` or `trials`"
        )
    version = content.setdefault("format_version", 1)
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise KVFillError(
            f"{path} has format version {version}, and this kvfill reads up to {FORMAT_VERSION}"
        )
    try:
        return cast(AnyResult, kinds[0].model_validate(content))
    except ValidationError as error:
        raise KVFillError(f"{path}: {first_problem(error)}") from None


def load_upgraded(given: str | Path | Measured) -> Measured:
    """As this release would have written it. `load` leaves a file's figures as they are."""
    result = given if isinstance(given, Measured) else load(given)
    if not result.caveats:
        result = result.with_caveats(DiffKind.EARLIER_RELEASE(warning=w) for w in result.warnings)
    try:
        return cast(Measured, command_of(result).upgraded(result))
    except KVFillError as error:
        raise KVFillError(
            f"{'the result' if isinstance(given, Measured) else given}: {error}"
        ) from None


def report_of(result: Measured) -> Report:
    return command_of(result).report(result)


def ranking_of(results: Mapping[str, Measured], max_tpot_ms: float | None = None) -> Ranking:
    if len(results) == 1 and command_of(*results.values()).comparing is None:
        return Ranking(results)
    return comparing(*results.values()).rank(results, max_tpot_ms)


def page_of(ranking: Ranking) -> str:
    from kvfill.measure.results.page import to_html

    page = command_of(*ranking.results.values()).page(ranking.results, ranking)
    gc.collect()  # The plots' garbage, which would otherwise be collected inside a timed step.
    return to_html(page, ranking)


def files_of(config: SavedConfig) -> ResultFiles:
    return ResultFiles(
        [
            (config.json_path, to_json),
            (getattr(config, "csv_path", None), to_csv),
            (config.html_path, lambda result: page_of(ranking_of({"": result}))),
        ]
    )
