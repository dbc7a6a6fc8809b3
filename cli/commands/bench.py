"""Measure decode speed over a grid of context lengths and batch sizes."""

from argparse import ArgumentParser, Namespace

from kvfill import measure
from kvfill.cli.measuring import add_measuring_arguments, measured
from kvfill.errors import KVFillError


def add_arguments(parser: ArgumentParser) -> None:
    add_measuring_arguments(parser, measure.BenchConfig)


def run(args: Namespace) -> None:
    if not any(result.points for result in measured(measure.bench, measure.BenchConfig, args)):
        raise KVFillError("no point could be measured")
