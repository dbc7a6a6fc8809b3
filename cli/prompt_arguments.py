"""The arguments that name a file of prompts."""

from argparse import ArgumentParser
from pathlib import Path

from kvfill.cli.arguments import at_least
from kvfill.measure.prompts.options import FORMAT_NAMES

PROMPTS_HELP = "JSON Lines, JSON, CSV, TSV, Parquet or text: a file, a folder or a pipe"


def add_format_arguments(parser: ArgumentParser) -> None:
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
        help="the key or column that holds the prompt (default: a well-known one)",
    )
    parser.add_argument(
        "--all-turns",
        action="store_true",
        help="read a ShareGPT conversation as a whole chat, not only its first question",
    )


def add_prompt_arguments(parser: ArgumentParser, count: int | None) -> None:
    parser.add_argument(
        "--prompts",
        type=Path,
        required=True,
        metavar="FILE",
        help=PROMPTS_HELP,
    )
    parser.add_argument(
        "--context", type=at_least(2), metavar="TOKENS", help="cut prompts to this length"
    )
    parser.add_argument(
        "--count",
        type=at_least(1),
        metavar="N",
        help=f"use the first N prompts (default: {f'up to {count}' if count else 'all'})",
    )
    add_format_arguments(parser)
