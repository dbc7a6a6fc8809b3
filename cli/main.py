"""Parses the command line. Each command imports its heavy parts only once it is run."""

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from kvfill import __version__
from kvfill.cli.commands import bench, check, compare, inspect, record, strategies
from kvfill.errors import KVFillError
from kvfill.text import one_line

FAILED, MISUSED, INTERRUPTED = 1, 2, 130


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"{self.prog}: {one_line(message)} (see {self.prog} --help)\n")


def build_parser() -> Parser:
    parser = Parser(
        prog="kvfill",
        description="Measure vLLM's decode speed at long context without paying for prefill.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"kvfill {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (bench, compare, record, inspect, strategies, check):
        # With abbreviations, an engine flag could be taken for one of ours.
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if "engine_flags" in args:
        args.engine_flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        args.run(args)
    except (KVFillError, OSError) as error:
        if getattr(args, "verbose", False):
            raise
        print(f"kvfill: {one_line(error)}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("kvfill: interrupted", file=sys.stderr)
        return INTERRUPTED
    return 0
