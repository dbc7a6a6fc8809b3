"""Writes docs/reference.md from the commands' parsers and the config's models."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from kvfill.cli.commands.strategies import option_rows
from kvfill.cli.main import build_parser
from kvfill.core.config import ExtraConfig
from kvfill.plugins.discovery import discover

PAGE = Path(__file__).parents[1] / "docs/reference.md"


def reference() -> str:
    opening = ["# Reference", "`python scripts/make_reference.py` writes this page from the code."]
    return "\n\n".join([*opening, *_commands(), *_config()]) + "\n"


def _commands() -> Iterator[str]:
    actions = build_parser()._actions
    (commands,) = (each for each in actions if isinstance(each, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        yield f"## `kvfill {name}`"
        yield " ".join(filter(None, [parser.description, parser.epilog]))
        rows = [
            (f"`{_usage(action)}`", (action.help or "").replace("%%", "%"))
            for action in parser._actions
            if action.dest != "help" and action.help != argparse.SUPPRESS
        ]
        yield _table(("Argument", "Meaning"), rows)


def _usage(action: argparse.Action) -> str:
    value = action.metavar or "|".join(action.choices or [action.dest.upper()])
    return " ".join([*action.option_strings[:1], *[str(value)] * (action.nargs != 0)])


def _config() -> Iterator[str]:
    yield "## Keys of `kv_connector_extra_config`"
    yield _options(ExtraConfig)
    for name, installed in discover().usable.items():
        if installed.package == "kvfill":
            yield f"## Strategy `{name}`"
            yield installed.strategy.__doc__ or ""
            if installed.strategy.Options.model_fields:
                yield _options(installed.strategy.Options)


def _options(model: type[BaseModel]) -> str:
    rows = option_rows(model.model_json_schema())
    return _table(
        ("Key", "Default", "Meaning"), ((f"`{k}`", f"`{d}`", text) for k, d, text in rows)
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(_escaped, cells))} |" for cells in lines)


def _escaped(cell: str) -> str:
    return cell.replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
