"""The arguments that name a file of prompts."""

from argparse import ArgumentParser
from pathlib import Path

from kvfill.cli.arguments import at_least


def add_prompt_arguments(parser: ArgumentParser, count: int | None) -> None:
    parser.add_argument(
        "--prompts",
        type=Path,
        required=True,
        metavar="FILE",
        help="JSON Lines, ShareGPT JSON, or a text file or folder",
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
