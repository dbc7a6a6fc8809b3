"""Run real prefills and save their KV for the replay strategy."""

from argparse import ArgumentParser, Namespace

from kvfill import measure
from kvfill.cli.console import Screen, print_lines
from kvfill.cli.flags import add_flags, add_model, config_from
from kvfill.errors import KVFillError
from kvfill.measure.for_cli import FillKind
from kvfill.text import counted


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_flags(parser, measure.RecordConfig)


def run(args: Namespace) -> None:
    with Screen() as screen:
        result = measure.record(config_from(args, measure.RecordConfig), screen.show)
    recorded = counted(result.recorded, "prompt")
    print_lines([f"Recorded {recorded}; {args.out} now holds {result.total}."])
    messages = {caveat.kind: caveat.message for caveat in result.caveats}
    if not_exact := messages.get(FillKind.NOT_EXACT.kind):
        raise KVFillError(not_exact)
    agrees = "Its replay agrees with a real prefill."
    print_lines([messages.get(FillKind.EXACTNESS_UNCHECKED.kind, agrees)])
