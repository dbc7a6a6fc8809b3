"""Measure decode speed over a grid of context lengths and batch sizes."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill.cli import arguments
from kvfill.cli.prompt_arguments import PROMPTS_HELP, add_format_arguments
from kvfill.errors import KVFillError
from kvfill.measure.config import MAX_PRECISE_REPEATS, MIN_PRECISE_REPEATS, BenchConfig
from kvfill.measure.jobs.bench import run_bench

OUR_KEY_FLAG = "--url-api-key"


def with_key_claimed(words: list[str]) -> list[str]:
    """Without --url, --api-key is part of a server's command line, and may list several keys."""
    if not any(word.partition("=")[0] == "--url" for word in words):
        return words
    return [re.sub(r"^--api[-_]key(?==|$)", OUR_KEY_FLAG, word) for word in words]


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_engine_arguments(parser, needs_model=False)
    parser.set_defaults(refuse=parser.error)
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
        default=[1],
        metavar="LIST",
        help="requests that decode together, such as 1,4,64 (default: 1)",
    )
    parser.add_argument(
        "--strategy",
        type=arguments.strategy_choice,
        metavar="NAME|JSON",
        help="what to fill with: `real` for stitched passages, `prefill` for a real prefill, or "
        "any strategy (default: auto, which is `real` where the values matter, or else `random`)",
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
    arguments.add_timing_arguments(parser, least_repeats=1, repeats=3)
    parser.add_argument(
        "--precision",
        type=arguments.positive_number,
        metavar="PERCENT",
        help="repeat each point until its 95%% interval is within this, "
        f"from {MIN_PRECISE_REPEATS} to {MAX_PRECISE_REPEATS} times",
    )
    parser.add_argument(
        "--csv",
        dest="csv_path",
        type=arguments.output_file,
        metavar="FILE",
        help="write the points",
    )
    _add_server_arguments(parser)


def _add_server_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("a running `vllm serve`")
    group.add_argument("--url", help="measure the server at this address; MODEL is then optional")
    group.add_argument(
        OUR_KEY_FLAG,
        dest="api_key",
        metavar="KEY",
        help="its key; beside --url, --api-key KEY says the same (default: $VLLM_API_KEY)",
    )
    group.add_argument(
        "--recording", metavar="DIR", help="build the prompts from the recording that it replays"
    )
    group.add_argument(
        "--devices",
        type=arguments.at_least(1),
        metavar="N",
        help="the GPUs behind the URL (default: as the server says)",
    )
    group.add_argument(
        "--stall-timeout",
        type=arguments.positive_number,
        metavar="SECONDS",
        help="give up after this long with no token (default: 60, or 600 for a real prefill)",
    )


def run(args: Namespace) -> None:
    from kvfill.cli.reporting import run_and_report

    if args.url is None and args.model is None:
        args.refuse("the following arguments are required: MODEL, or --url")
    if not run_and_report(run_bench, arguments.config_from(args, BenchConfig)).points:
        raise KVFillError("no point could be measured")
