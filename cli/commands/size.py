"""Find how many replicas hold a trace's busiest minute, and what their tokens cost."""

from argparse import ArgumentParser, Namespace

from kvfill import measure
from kvfill.cli.measuring import add_measuring_arguments, measured
from kvfill.errors import KVFillError


def add_arguments(parser: ArgumentParser) -> None:
    add_measuring_arguments(parser, measure.SizeConfig)


def run(args: Namespace) -> None:
    if not any(result.replicas for result in measured(measure.size, measure.SizeConfig, args)):
        raise KVFillError("no number of replicas holds this traffic")
