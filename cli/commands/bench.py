"""Measure decode speed over a grid of context lengths and batch sizes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill import measure
from kvfill.cli import arguments
from kvfill.cli.configuration_arguments import add_configuration_arguments
from kvfill.cli.deployment_arguments import add_deployment_arguments
from kvfill.cli.prompt_arguments import PROMPTS_HELP, add_format_arguments
from kvfill.errors import KVFillError
from kvfill.measure.config import MAX_PRECISE_REPEATS, MIN_PRECISE_REPEATS, BenchConfig
from kvfill.measure.configurations.turns import Job
from kvfill.measure.results.models import BenchResult
from kvfill.measure.sweep.starts import over_starts


def add_arguments(parser: ArgumentParser) -> None:
    add_deployment_arguments(parser)
    parser.add_argument(
        "--context",
        dest="contexts",
        type=arguments.list_of(arguments.length_or_range),
        metavar="LIST",
        help="prompt lengths, such as 512,2k,128k, or a mix such as 2k..64k; k is 1024 "
        "(default: 1k)",
    )
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help=f"take the mix of lengths from a data set or a trace. {PROMPTS_HELP}",
    )
    parser.add_argument(
        "--count", type=arguments.at_least(1), metavar="N", help="read only its first N requests"
    )
    add_format_arguments(parser)
    parser.add_argument(
        "--batch",
        dest="batches",
        type=arguments.list_of(arguments.at_least(1)),
        metavar="LIST",
        help="requests that decode together, such as 1,4,64 (default: 1)",
    )
    parser.add_argument(
        "--max-tpot-ms",
        type=arguments.positive_number,
        metavar="X",
        help="also find the largest batch that stays under X at each context",
    )
    parser.add_argument(
        "--percentile",
        type=arguments.percentile,
        metavar="P",
        help="hold this percentile of the step time to --max-tpot-ms, such as 99 (default: TPOT)",
    )
    arguments.add_timing_arguments(parser, BenchConfig, least_repeats=1)
    parser.add_argument(
        "--precision",
        type=arguments.positive_number,
        metavar="PERCENT",
        help="repeat each point until its 95%% interval is within this, "
        f"from {MIN_PRECISE_REPEATS} to {MAX_PRECISE_REPEATS} times",
    )
    parser.add_argument(
        "--explain",
        action="store_true",
        help="once the points are timed, run each again to find where its step's time goes, "
        "and how many bytes it moves",
    )
    parser.add_argument(
        "--csv",
        dest="csv_path",
        type=arguments.output_file,
        metavar="FILE",
        help="write the points",
    )
    add_configuration_arguments(parser)


def run(args: Namespace) -> None:
    from kvfill.cli.running import run_job

    job = Job(BenchConfig, BenchResult, measure.bench, over_starts)
    if not any(result.points for result in run_job(job, args)):
        raise KVFillError("no point could be measured")
