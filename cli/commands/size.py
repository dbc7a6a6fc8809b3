"""Find how many replicas hold a trace's busiest minute, and what their tokens cost."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill import measure
from kvfill.cli import arguments
from kvfill.cli.configuration_arguments import add_configuration_arguments
from kvfill.cli.deployment_arguments import add_deployment_arguments
from kvfill.cli.prompt_arguments import PROMPTS_HELP, add_format_arguments
from kvfill.errors import KVFillError
from kvfill.measure.config import SizeConfig
from kvfill.measure.configurations.turns import Job
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sizing.starts import over_starts


def add_arguments(parser: ArgumentParser) -> None:
    add_deployment_arguments(parser)
    parser.add_argument(
        "--prompts",
        type=Path,
        required=True,
        metavar="TRACE",
        help=f"the traffic: a log of requests, or a data set. {PROMPTS_HELP}",
    )
    parser.add_argument(
        "--max-tpot-ms",
        type=arguments.positive_number,
        required=True,
        metavar="X",
        help="the target: the most that a user may wait for each output token",
    )
    parser.add_argument(
        "--percentile",
        type=arguments.percentile,
        metavar="P",
        help="hold this percentile of the tokens to the target, such as 99 (default: their mean)",
    )
    parser.add_argument(
        "--rate",
        type=arguments.positive_number,
        metavar="R",
        help="requests a second: it rescales the trace's times, or gives Poisson arrivals to a "
        "file that has none",
    )
    parser.add_argument(
        "--window",
        type=arguments.positive_number,
        metavar="SECONDS",
        help="the length of the busiest stretch, which each trial replays "
        + arguments.default_of(SizeConfig, "window"),
    )
    parser.add_argument(
        "--price-per-gpu-hour",
        type=arguments.positive_number,
        metavar="PRICE",
        help="also give the cost of a million output tokens, in the same currency",
    )
    parser.add_argument(
        "--output-len",
        type=arguments.at_least(2),
        metavar="TOKENS",
        help="for requests whose output length the file does not give",
    )
    parser.add_argument(
        "--count", type=arguments.at_least(1), metavar="N", help="read only its first N requests"
    )
    add_format_arguments(parser)
    arguments.add_saving_arguments(parser)
    add_configuration_arguments(parser)


def run(args: Namespace) -> None:
    from kvfill.cli.running import run_job

    job = Job(SizeConfig, SizeResult, measure.size, over_starts)
    if not any(result.replicas for result in run_job(job, args)):
        raise KVFillError("no number of replicas holds this traffic")
