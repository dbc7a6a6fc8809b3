"""What `bench` and `size` share: one configuration, or several with `--vary` and `--configs`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvfill import measure
from kvfill.cli.console import Screen, print_lines, print_ranking, run_and_report
from kvfill.cli.flags import add_flags, add_model, config_from, given_fields
from kvfill.measure import BenchConfig, SizeConfig
from kvfill.measure.for_cli import SEVERAL, Measured


def add_measuring_arguments(parser: ArgumentParser, config: type[BenchConfig | SizeConfig]) -> None:
    add_model(parser, is_needed=False)
    group = add_flags(parser, config)[SEVERAL]
    group.add_argument(
        "--vary",
        type=_varied,
        action="append",
        metavar="FLAG=A,B",
        help="measure each of these values of a flag, such as tensor-parallel-size=1,2; repeat it "
        "for a grid",
    )
    group.add_argument(
        "--configs", metavar="FILE", help="measure each named set of flags in this YAML or JSON"
    )
    parser.set_defaults(refuse=parser.error)


def measured(
    call: Callable[..., Measured], config_type: type[BenchConfig | SizeConfig], args: Namespace
) -> list[Any]:
    """The result of each configuration that has one."""
    if not args.vary and args.configs is None:
        if args.url is None and args.model is None:
            args.refuse("the following arguments are required: MODEL, or --url")
        return [run_and_report(call, config_from(args, config_type))]
    vary = dict(args.vary or ())
    if args.out is None:
        args.refuse("--vary and --configs need --out DIR, for their results")
    if args.json_path or getattr(args, "csv_path", None):
        args.refuse("each configuration's result is saved in --out, so leave out --json and --csv")
    if len(vary) < len(args.vary or ()):
        args.refuse("argument --vary: a flag is varied twice; give its values together")
    # Its flags may go together only once a configuration has added its own, as --devices and --url.
    shared, screen = config_type.model_construct(**given_fields(args, config_type)), Screen()
    try:
        with screen:
            ranking = measure.rank(shared, vary, args.configs, screen.show)
        return list(ranking.results.values())
    finally:
        if screen.ranking:
            print_lines([f"* {warning}" for warning in screen.ranking.warnings])
            print_lines(
                [*screen.ranking.left_out, f"The report is {Path(args.out, 'report.html')}."]
            )
            print_ranking(screen.ranking)


def _varied(text: str) -> tuple[str, list[str]]:
    flag, equals, values = (part.strip() for part in text.partition("="))
    if not (equals and re.fullmatch(r"-{0,2}[A-Za-z][\w.-]*", flag)):
        raise ArgumentTypeError(f"{text!r} is not a flag and its values, such as block-size=16,32")
    if re.search(r"[{\[]", values):
        raise ArgumentTypeError(f"JSON has commas of its own, so vary {flag} with --configs FILE")
    return flag.lstrip("-"), list(dict.fromkeys(map(str.strip, values.split(","))))
