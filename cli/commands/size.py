"""Find how many replicas a trace needs, and what they cost."""

from argparse import ArgumentParser, Namespace

from kvfill import measure
from kvfill.cli.measuring import add_measuring_arguments, measured
from kvfill.errors import KVFillError


def add_arguments(parser: ArgumentParser) -> None:
    add_measuring_arguments(parser, measure.SizeConfig)


def run(args: Namespace) -> None:
    if not (args.max_tpot_ms or args.max_ttft_ms):
        args.refuse("the following arguments are required: --max-tpot-ms")
    results = measured(measure.size, measure.SizeConfig, args)
    if not any(result.replicas for result in results):
        pool = "the pool does not hold" if args.replicas else "no number of replicas holds"
        raise KVFillError(f"{pool} this traffic")
