"""Writes docs/reference.md from the commands' parsers, the config's models and the caveats."""

import argparse
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from kvfill import measure
from kvfill.cli.commands.strategies import every_strategy, option_rows
from kvfill.cli.main import build_parser
from kvfill.core.config import ExtraConfig
from kvfill.measure import caveats

PAGE = Path(__file__).parents[1] / "docs/reference.md"
GLOSSARY = Path(__file__).with_name("glossary.md")


def reference() -> str:
    opening = [
        "# Reference",
        "This page has the [glossary](#glossary), every command's flags, the connector's "
        "[config](#keys-of-kv_connector_extra_config), and the "
        "[kinds of caveat](#kinds-of-caveat).",
        "## Glossary",
        GLOSSARY.read_text(encoding="utf-8").strip(),
    ]
    return "\n\n".join([*opening, *_commands(), *_config(), *_caveats()]) + "\n"


def _commands() -> Iterator[str]:
    actions = build_parser()._actions
    (commands,) = (each for each in actions if isinstance(each, argparse._SubParsersAction))
    of_bench = _arguments(commands.choices["bench"])
    for name, parser in commands.choices.items():
        yield f"## `kvfill {name}`"
        yield " ".join(filter(None, [parser.description, parser.epilog]))
        rows = _arguments(parser)
        shared = [row for row in rows if row in of_bench] if name != "bench" else []
        yield _table(("Argument", "Meaning"), (row for row in rows if row not in shared))
        if shared:
            flags = ", ".join(f"`{usage.strip('`').split()[0]}`" for usage, _ in shared)
            yield f"It also takes these, as `bench` does: {flags}."


def _arguments(parser: argparse.ArgumentParser) -> list[tuple[str, str]]:
    return [
        (f"`{_usage(action)}`", (action.help or "").replace("%%", "%"))
        for action in parser._actions
        if action.dest != "help" and action.help != argparse.SUPPRESS
    ]


def _usage(action: argparse.Action) -> str:
    value = action.metavar or "|".join(action.choices or [action.dest.upper()])
    values = [] if action.nargs == 0 else [str(value)]
    return " ".join([*action.option_strings[:1], *values])


def _caveats() -> Iterator[str]:
    yield "## Kinds of caveat"
    yield "A caveat's `message` explains it, and may change. A program should go by its `kind`."
    folder = Path(measure.__file__).parent
    for file in folder.rglob("caveats.py"):
        importlib.import_module(
            ".".join([measure.__name__, *file.relative_to(folder).with_suffix("").parts])
        )
    rows = []
    for kinds in sorted(caveats.Kind.__subclasses__(), key=lambda kinds: kinds.__module__):
        words = vars(kinds)["__doc__"] or sys.modules[kinds.__module__].__doc__ or ""
        rows.append((words.rstrip("."), ", ".join(f"`{each.kind}`" for each in kinds)))
    yield _table(("What they are about", "Kinds"), rows)


def _config() -> Iterator[str]:
    yield "## Keys of `kv_connector_extra_config`"
    yield _options(ExtraConfig)
    for name, installed in every_strategy().items():
        if installed.package == "kvfill":
            yield f"## Strategy `{name}`"
            yield inspect.getdoc(installed.strategy) or ""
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
