"""Show what changed between two results of `bench` or `size`, and fail a CI job on a slowdown."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Annotated, TypeAlias

from pydantic import BaseModel, BeforeValidator, Field

from kvfill.cli.console import print_report
from kvfill.cli.flags import add_flags
from kvfill.measure import DiffResult, Undecided, diff
from kvfill.measure.for_cli import Flag, diff_report, require_no_input, write_text

SLOWER = 3


Percent: TypeAlias = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(lambda text: text.strip().removesuffix("%")),
]


class DiffFlags(BaseModel):
    fail_over: Annotated[
        Percent | None,
        Flag(
            "PERCENT",
            f"exit with {SLOWER} if B measurably loses by more than this in a time or in its "
            "largest batch, cannot run a point that A ran, or needs that many more devices; and "
            "with 1 if the noise could hide such a loss",
        ),
    ] = None
    json_path: Annotated[Path | None, Flag("FILE", "write the changes", "--json")] = None


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("before", type=Path, metavar="A", help="the baseline, as JSON or CSV")
    parser.add_argument("after", type=Path, metavar="B", help="the result to judge")
    add_flags(parser, DiffFlags)


def run(args: Namespace) -> int:
    require_no_input(args.json_path, [args.before, args.after])
    try:
        result = diff(args.before, args.after, args.fail_over)
    except Undecided as undecided:
        _show(undecided.result, args.json_path)
        raise
    _show(result, args.json_path)
    return SLOWER if result.failed else 0


def _show(result: DiffResult, json_path: Path | None) -> None:
    print_report(diff_report(result))
    if json_path:
        write_text(json_path, result.model_dump_json(indent=2) + "\n")
