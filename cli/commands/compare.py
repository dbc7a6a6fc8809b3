"""Show how far each strategy is from a real prefill, on your model and your prompts."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill import measure
from kvfill.cli import arguments
from kvfill.cli.prompt_arguments import add_prompt_arguments
from kvfill.measure.config import DEFAULT_COMPARE_CONTEXT, DEFAULT_COMPARE_COUNT, CompareConfig


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_engine_arguments(parser)
    add_prompt_arguments(parser, f"up to {DEFAULT_COMPARE_COUNT}", DEFAULT_COMPARE_CONTEXT)
    parser.add_argument(
        "--recording", type=Path, metavar="DIR", help="for replay (default: record one first)"
    )
    parser.add_argument(
        "--strategy",
        dest="strategies",
        type=arguments.strategy_choice,
        action="append",
        metavar="NAME|JSON",
        help="compare only this one, or `real`; repeat it for more (default: every installed one, "
        "and `real` where the values matter)",
    )
    parser.add_argument(
        "--tolerance",
        type=arguments.positive_number,
        metavar="PERCENT",
        help="how far from real prefill a recommended strategy may be "
        + arguments.default_of(CompareConfig, "tolerance"),
    )
    arguments.add_timing_arguments(parser, CompareConfig, least_repeats=2)


def run(args: Namespace) -> None:
    from kvfill.cli.reporting import run_and_report

    run_and_report(measure.compare, arguments.config_from(args, CompareConfig))
