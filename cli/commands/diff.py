"""Show what changed between two results of `bench` or `size`, and fail a CI job on a slowdown."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill.cli import arguments
from kvfill.measure import diff
from kvfill.measure.results.saving import require_no_input, write_text
from kvfill.measure.sweep.diff_report import difference_report

SLOWER = 3


def percent(text: str) -> float:
    if not 0 <= (value := float(text.strip().removesuffix("%"))) < math.inf:
        raise ValueError(text)
    return value


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("before", type=Path, metavar="A", help="the baseline, as JSON or CSV")
    parser.add_argument("after", type=Path, metavar="B", help="the result to judge")
    parser.add_argument(
        "--fail-over",
        type=percent,
        metavar="PERCENT",
        help=f"exit with {SLOWER} if B measurably loses by more than this in a time or in its "
        "largest batch, cannot run a point that A ran, or needs that many more devices",
    )
    parser.add_argument(
        "--json",
        dest="json_path",
        type=arguments.output_file,
        metavar="FILE",
        help="write the changes",
    )


def run(args: Namespace) -> int:
    from kvfill.cli.reporting import print_report

    result = diff(args.before, args.after, args.fail_over)
    require_no_input(args.json_path, [args.before, args.after])
    print_report(difference_report(result))
    if args.json_path:
        write_text(args.json_path, result.model_dump_json(indent=2) + "\n")
    return SLOWER if result.failed else 0
