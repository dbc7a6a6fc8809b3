"""List the installed strategies and their options."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from kvfill.cli.console import print_table
from kvfill.measure.for_cli import Table
from kvfill.text import one_line

if TYPE_CHECKING:
    from kvfill.plugins.discovery import Installed


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print each config's JSON Schema")


def run(args: Namespace) -> None:
    from kvfill.plugins.discovery import discover

    problems = discover().problems
    listed: dict[str, dict[str, Any]] = {
        name: {
            "package": each.package,
            "description": (each.strategy.__doc__ or "").strip().partition("\n\n")[0],
            "schema": each.strategy.Options.model_json_schema(),
        }
        for name, each in every_strategy().items()
    }
    if args.json:
        print(json.dumps({"strategies": listed, "problems": problems}, indent=2))
        return
    rows: list[tuple[str, ...]] = []
    for name, each in listed.items():
        rows.append((name, each["package"], "", "", each["description"]))
        rows += [("", "", *option) for option in option_rows(each["schema"])]
    headings = ("strategy", "package", "option", "default", "description")
    print_table(Table(headings, rows, text_columns=len(headings)))
    for problem in problems:
        print(f"kvfill: {one_line(problem)}", file=sys.stderr)


def every_strategy() -> dict[str, Installed]:
    """`real` is no plugin, since the connector has to make its starter."""
    from kvfill.core.starter.strategy import Real
    from kvfill.plugins.discovery import Installed, discover

    return dict(sorted((discover().usable | {Real.name: Installed(Real, "kvfill")}).items()))


def option_rows(schema: dict[str, Any]) -> list[tuple[str, str, str]]:
    """The name, default and description of each option in a JSON Schema."""
    rows = []
    for name, option in schema.get("properties", {}).items():
        required = name in schema.get("required", ())
        default = "required" if required else json.dumps(option.get("default"))
        description = option.get("description", "")
        if "enum" in option:
            description += f" One of {', '.join(map(json.dumps, option['enum']))}."
        rows.append((name, default, description))
    return rows
