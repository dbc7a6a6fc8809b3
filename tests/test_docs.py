"""The docs' snippets run, and their reference tables match the code."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

import kvfill.plugins
from kvfill.cli.commands.strategies import option_rows
from kvfill.cli.main import build_parser, main
from kvfill.core.config import ExtraConfig
from kvfill.plugins.discovery import discover

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
EVERYTHING = "\n".join(PAGES.values())
SHELL = "\n".join(re.findall(r"```sh\n(.*?)```", EVERYTHING, re.S)).replace("\\\n", " ")
CONFIGS = re.findall(r"--kv-transfer-config '(.*?)'", SHELL, re.S)
COMMANDS = re.findall(r"^kvfill (.*)", SHELL, re.M)


def test_the_snippets_were_found():
    assert len(CONFIGS) >= 3
    assert len(COMMANDS) >= 10


@pytest.mark.parametrize("config", CONFIGS, ids=range(len(CONFIGS)))
def test_each_config_is_valid(config, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/data/format-1")  # It holds a folder called `recording`.
    assert main(["check", config]) == 0


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[:30])
def test_each_command_is_valid(command, monkeypatch):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    monkeypatch.chdir(ROOT / "tests/data/format-1")
    arguments = shlex.split(command, comments=True)
    args, unknown = build_parser().parse_known_args(arguments)
    if "engine_flags" not in args:
        assert main(arguments) == 0
    elif unknown:
        AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(unknown)


def test_the_configuration_reference_matches_the_models():
    ours = [each.strategy for each in discover().usable.values() if each.package == "kvfill"]
    expected = [
        f"| `{name}` | `{default}` | {description} |"
        for model in (ExtraConfig, *(strategy.Options for strategy in ours))
        for name, default, description in option_rows(model.model_json_schema())
    ]
    assert re.findall(r"^\| `.*", PAGES["configuration.md"], re.M) == expected
    for strategy in ours:
        assert f"### `{strategy.name}`\n\n{strategy.__doc__}" in PAGES["configuration.md"]


def test_every_public_name_is_documented():
    from kvfill.core.vllm.metrics import COUNTERS
    from kvfill.core.vllm.reasons import REASONS
    from kvfill.core.vllm.scheduler import Receipt
    from kvfill.measure.sweep import MaxBatch, Point, Skipped
    from kvfill.measure.verdict import Change, Outcome

    records = Point, Skipped, MaxBatch, Change, Outcome, Receipt
    names = [field.name for record in records for field in fields(record)]
    names += [*kvfill.plugins.__all__, *REASONS, *COUNTERS]
    assert [name for name in names if not re.search(rf"`{name}\b", EVERYTHING)] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", PAGES[page]):
        assert (folder / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (folder / target).read_text(), re.M)
            assert anchor in [each.lower().replace(" ", "-") for each in headings]
