"""Run real prefills and save their KV for the replay strategy."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill import measure
from kvfill.cli import arguments
from kvfill.cli.prompt_arguments import add_prompt_arguments
from kvfill.errors import KVFillError
from kvfill.measure.config import STARTER_PASSAGE_TOKENS, STARTER_PASSAGES, RecordConfig
from kvfill.measure.fills.caveats import FillKind
from kvfill.text import counted


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_engine_arguments(parser)
    add_prompt_arguments(parser, f"all, or {STARTER_PASSAGES} passages", STARTER_PASSAGE_TOKENS)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to add to"
    )


def run(args: Namespace) -> None:
    from kvfill.cli.console import Screen, print_lines

    with Screen() as screen:
        result = measure.record(arguments.config_from(args, RecordConfig), screen.show)
    recorded = counted(result.recorded, "prompt")
    print_lines([f"Recorded {recorded}; {args.out} now holds {result.total}."])
    messages = {caveat.kind: caveat.message for caveat in result.caveats}
    if not_exact := messages.get(FillKind.NOT_EXACT.kind):
        raise KVFillError(not_exact)
    agrees = "Its replay agrees with a real prefill."
    print_lines([messages.get(FillKind.EXACTNESS_UNCHECKED.kind, agrees)])
