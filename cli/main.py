"""Parses the command line. Each command imports its heavy parts only once it is run."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from kvfill import __version__
from kvfill.cli.commands import (
    bench,
    check,
    compare,
    convert,
    diff,
    inspect,
    record,
    report,
    size,
    strategies,
)
from kvfill.errors import KVFillError
from kvfill.measure.for_cli import Terminated, raising_on_termination
from kvfill.text import one_line

FAILED, MISUSED, INTERRUPTED = 1, 2, 130
ENGINE_COMMANDS = ("bench", "size", "compare", "record")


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
    for module in (bench, size, diff, report, compare, record, convert, inspect, strategies, check):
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


def with_model_first(words: Sequence[str]) -> list[str]:
    """Lets a server's own command line follow a command that starts an engine."""
    command, rest = list(words[:1]), list(words[1:])
    if command and command[0] in ENGINE_COMMANDS:
        if rest[:2] == ["vllm", "serve"]:
            rest = rest[2:]
        if rest and rest[0].partition("=")[0] in ("--model", "--config"):
            rest.insert(0, "")  # No MODEL: these flags name it.
    # Without --url, --api-key is part of a server's command line, and may list several keys.
    if command in (["bench"], ["size"]) and any(word.partition("=")[0] == "--url" for word in rest):
        rest = [re.sub(r"^--api[-_]key(?==|$)", "--url-api-key", word) for word in rest]
    return command + rest


def with_varied_flags_joined(words: list[str]) -> list[str]:
    """In `--vary --dtype=a,b`, argparse would see two flags."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--vary"] and "=" in word:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def parse(parser: Parser, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """kvfill's arguments, and the words that it does not know."""
    words = with_varied_flags_joined(with_model_first(argv))
    args, unknown = parser.parse_known_args(words)
    # Configurations may name their own models. An engine flag's value is then taken for MODEL.
    has_configurations = "vary" in args and (args.vary or args.configs)
    if has_configurations and args.model and words[words.index(args.model, 1) - 1] in unknown:
        return parser.parse_known_args([words[0], "", *words[1:]])
    return args, unknown


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, unknown = parse(parser, sys.argv[1:] if argv is None else argv)
    if "engine_flags" in args:
        args.engine_flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        with raising_on_termination():
            return args.run(args) or 0
    except (KVFillError, OSError) as error:
        if getattr(args, "verbose", False):
            raise
        print(f"kvfill: {one_line(error)}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("kvfill: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Terminated as stop:
        print(f"kvfill: stopped by {stop.signal.name}", file=sys.stderr)
        return 128 + stop.signal  # as a shell reports it
