"""List the installed strategies and their options."""

import json
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from kvfill.cli.console import print_table
from kvfill.measure.for_cli import Table
from kvfill.text import one_line


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print each config's JSON Schema")


def run(args: Namespace) -> None:
    from kvfill.plugins.discovery import discover

    registry = discover()
    listed: dict[str, dict[str, Any]] = {
        name: {
            "package": each.package,
            "description": (each.strategy.__doc__ or "").strip().partition("\n\n")[0],
            "schema": each.strategy.Options.model_json_schema(),
        }
        for name, each in registry.usable.items()
    }
    if args.json:
        print(json.dumps({"strategies": listed, "problems": registry.problems}, indent=2))
        return
    rows: list[tuple[str, ...]] = []
    for name, each in listed.items():
        rows.append((name, each["package"], "", "", each["description"]))
        rows += [("", "", *option) for option in option_rows(each["schema"])]
    headings = ("strategy", "package", "option", "default", "description")
    print_table(Table(headings, rows, text_columns=len(headings)))
    for problem in registry.problems:
        print(f"kvfill: {one_line(problem)}", file=sys.stderr)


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
