"""Draw one or several saved results, or export them for other tools, without an engine."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel

from kvfill.cli.console import print_lines, print_ranking, print_report
from kvfill.cli.flags import add_flags
from kvfill.errors import KVFillError
from kvfill.measure import BenchResult
from kvfill.measure.for_cli import (
    EXPORTS,
    MAX_CONFIGURATIONS,
    AnyCase,
    Flag,
    Measured,
    Positive,
    comparing,
    load_upgraded,
    page_of,
    ranking_of,
    report_of,
    require_no_input,
    write_text,
)


class ReportFlags(BaseModel):
    max_tpot_ms: Annotated[
        Positive | None,
        Flag(
            "X",
            "judge all of them by this target (default: the strictest that one was measured with)",
        ),
    ] = None
    html_path: Annotated[Path | None, Flag("FILE", "write one page for all of them", "--html")] = (
        None
    )
    export: Annotated[
        Literal["vllm", "dynamo"] | None,
        AnyCase,
        Flag("vllm|dynamo", "write what `vllm bench sweep plot_pareto` or Dynamo's planner reads"),
    ] = None
    out: Annotated[Path | None, Flag("PATH", "the folder to export to")] = None


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "results",
        type=Path,
        nargs="+",
        metavar="RESULT",
        help="results of `bench` or of `size`, each named by its file, or one of `compare`",
    )
    add_flags(parser, ReportFlags)


def run(args: Namespace) -> None:
    if (args.export is None) != (args.out is None):
        raise KVFillError("--export and --out go together")
    paths = _by_name(args.results)
    if len(paths) > MAX_CONFIGURATIONS:
        raise KVFillError(f"a report takes at most {MAX_CONFIGURATIONS} results")
    results = {name: load_upgraded(path) for name, path in paths.items()}
    if len(results) > 1:
        comparing(*results.values()).require_alike(results)
    ranking = ranking_of(results, args.max_tpot_ms)
    require_no_input(args.html_path, args.results)
    if args.export:
        _export(results, args)
    elif not args.html_path:
        for name, result in results.items():
            report = report_of(result)
            print_lines([f"{name}: {report.title}"])
            print_report(report)
    if not args.export and (len(results) > 1 or args.max_tpot_ms):
        print_ranking(ranking)
    if args.html_path:
        write_text(args.html_path, page_of(ranking))


def _export(results: Mapping[str, Measured], args: Namespace) -> None:
    sweeps = {name: result for name, result in results.items() if isinstance(result, BenchResult)}
    if not sweeps:
        raise KVFillError("only results of `bench` can be exported")
    export = EXPORTS[args.export](sweeps, args.out.expanduser())
    for path in export.files:
        require_no_input(path, args.results)
    for path, content in export.files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(content, indent=2) + "\n")
    print_lines(
        [*(f"* {each}" for each in export.warnings), *(f"Wrote {p}." for p in export.files)]
    )


def _by_name(paths: list[Path]) -> dict[str, Path]:
    """Each by its file's stem, or by as much more as tells them apart."""
    paths = list(dict.fromkeys(paths))
    for name_of in (lambda p: p.stem, lambda p: p.name, lambda p: f"{p.parent.name}/{p.stem}"):
        if len(named := {name_of(path): path for path in paths}) == len(paths):
            return named
    return {str(path): path for path in paths}
