"""The arguments that name a file of prompts."""

from argparse import ArgumentParser
from pathlib import Path
from typing import get_args

from kvfill.cli.arguments import at_least
from kvfill.measure.prompt_options import FORMAT_NAMES, TimeUnit

PROMPTS_HELP = "JSON Lines, JSON, CSV, TSV, Parquet or text: a file, a folder or a pipe"


def add_format_arguments(parser: ArgumentParser) -> None:
    """For a command that takes traces as well as prompts."""
    _add_text_arguments(parser)
    parser.add_argument(
        "--output-field",
        type=lambda name: name or None,
        metavar="NAME",
        help="the key or column that holds the output's length (default: a well-known one)",
    )
    parser.add_argument(
        "--time-field",
        type=lambda name: name or None,
        metavar="NAME",
        help="the key or column that holds the arrival time (default: a well-known one)",
    )
    parser.add_argument(
        "--time-unit",
        type=str.lower,
        choices=get_args(TimeUnit),
        help="the unit of the arrival times (default: as the file shows it)",
    )


def _add_text_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--prompt-format",
        type=str.lower,
        choices=list(FORMAT_NAMES),
        help="how to read --prompts (default: by its name and its start)",
    )
    parser.add_argument(
        "--prompt-field",
        type=lambda name: name or None,
        metavar="NAME",
        help="the key or column that holds the prompt or its length, such as usage.prompt_tokens "
        "(default: a well-known one)",
    )
    parser.add_argument(
        "--all-turns",
        action="store_true",
        help="read a ShareGPT conversation as a whole chat, not only its first question",
    )


def add_prompt_arguments(parser: ArgumentParser, count: str, context: int) -> None:
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help=f"{PROMPTS_HELP} (default: passages that the model writes)",
    )
    parser.add_argument(
        "--context",
        type=at_least(2),
        metavar="TOKENS",
        help=f"cut prompts to this length; without --prompts, their length (default: {context})",
    )
    parser.add_argument(
        "--count",
        type=at_least(1),
        metavar="N",
        help=f"use the first N prompts (default: {count})",
    )
    _add_text_arguments(parser)
    parser.set_defaults(output_field=None, time_field=None, time_unit=None)
