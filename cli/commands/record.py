"""Run real prefills and save their KV for the replay strategy."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill.cli import arguments
from kvfill.cli.prompt_arguments import add_prompt_arguments
from kvfill.errors import KVFillError
from kvfill.measure.config import STARTER_PASSAGE_TOKENS, STARTER_PASSAGES, RecordConfig
from kvfill.measure.jobs.record import run_record
from kvfill.text import counted


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_engine_arguments(parser)
    add_prompt_arguments(parser, f"all, or {STARTER_PASSAGES} passages", STARTER_PASSAGE_TOKENS)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to add to"
    )


def run(args: Namespace) -> None:
    from kvfill.cli.console import engine_screen, print_lines

    with engine_screen(args.verbose) as screen:
        result = run_record(arguments.config_from(args, RecordConfig), screen.show)
    recorded = counted(result.recorded, "prompt")
    print_lines([f"Recorded {recorded}; {args.out} now holds {result.total}."])
    if result.agrees_with_prefill is False:
        raise KVFillError(result.warnings[-1])
    print_lines(
        [
            "Its replay agrees with a real prefill."
            if result.agrees_with_prefill
            else result.warnings[-1]
        ]
    )
