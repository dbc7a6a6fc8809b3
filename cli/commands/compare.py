"""Show how far each strategy is from a real prefill, on your model and your prompts."""

from argparse import ArgumentParser, Namespace

from kvfill import measure
from kvfill.cli.console import run_and_report
from kvfill.cli.flags import add_flags, add_model, config_from


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_flags(parser, measure.CompareConfig)


def run(args: Namespace) -> None:
    run_and_report(measure.compare, config_from(args, measure.CompareConfig))
