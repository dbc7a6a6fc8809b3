"""The docs' snippets run, and their reference tables match the code."""

import re
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

import kvfill.measure
import kvfill.plugins
from kvfill.cli.flags import config_from
from kvfill.cli.main import build_parser, main, parse
from kvfill.measure.config import EngineConfig
from kvfill.measure.configurations.named import named_configs
from kvfill.measure.engines.serve_flags import parse_serve_flags
from kvfill.measure.results.models import Model
from kvfill.measure.sweep.csv import COLUMNS
from scripts.make_reference import reference
from tests.support.manual import CALLS, shell_of, write_configs

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
EVERYTHING = "\n".join(PAGES.values())
SHELL = shell_of(EVERYTHING)
CONFIGS = re.findall(r"--kv-transfer-config '(.*?)'", SHELL, re.S)
COMMANDS = re.findall(r"^kvfill (.*)", SHELL, re.M)


def test_the_snippets_were_found():
    assert len(CONFIGS) >= 3
    assert len(COMMANDS) >= 10


@pytest.mark.parametrize("snippet", CONFIGS, ids=range(len(CONFIGS)))
def test_each_config_is_valid(snippet, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/data/format-1")  # It holds a folder called `recording`.
    assert main(["check", snippet]) == 0


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[:30])
def test_each_command_is_valid(command, monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "work"))
    Path("serve.yaml").write_text("model: MODEL\nport: 8000\n")
    write_configs(Path())
    Path("calls.csv").write_text(CALLS)
    (Path() / "examples").symlink_to(ROOT / "examples")
    shutil.copy(ROOT / "examples/trace.jsonl", ".")
    for name in ("before.json", "after.json"):
        shutil.copy(ROOT / "tests/data/release-0.1.0/bench.json", name)
    shutil.copy(ROOT / "tests/data/release-0.2.0/bench.json", "tp4.json")
    arguments = shlex.split(command, comments=True)
    args, unknown = parse(build_parser(), arguments)
    if "engine_flags" not in args:
        assert main(arguments) == 0
        return
    args.engine_flags = unknown
    configs = [args]
    if getattr(args, "vary", None) or getattr(args, "configs", None):
        kind = kvfill.measure.BenchConfig if arguments[0] == "bench" else kvfill.measure.SizeConfig
        configs = named_configs(
            config_from(args, kind), dict(args.vary or ()), args.configs
        ).values()
    for each in configs:
        overrides = getattr(each, "overrides", ())
        if each.engine_flags or overrides:
            parse_serve_flags(each.model, each.engine_flags, overrides=overrides)


def test_the_reference_is_what_the_code_gives():
    assert PAGES["reference.md"] == reference(), "run `python scripts/make_reference.py`"
    assert '| `on_miss` | `"stitch"` |' in reference()
    assert "| `--max-tpot-ms X` |" in reference()
    assert "`slow_front_end`, " in reference()


def undocumented(names, text):
    """A name counts when it is a whole code span, or is called or labelled there."""
    return [name for name in names if not re.search(rf"`{name}[`({{]", text)]


def test_a_longer_name_does_not_document_its_start():
    text = "`tpot_ms_mean`, `strategy.name`, `batch size`, `load(path)`, `seed`"
    names = ["tpot_ms", "strategy", "batch", "load", "seed"]
    assert undocumented(names, text) == names[:3]


def test_every_public_name_is_documented():
    from kvfill.core.vllm.metrics import COUNTERS
    from kvfill.core.vllm.reasons import REASONS
    from kvfill.core.vllm.scheduler import Receipt

    names = [field.name for field in fields(Receipt)]
    names += [*kvfill.plugins.__all__, *REASONS, *COUNTERS]
    assert undocumented(names, EVERYTHING) == []


def fields_of(base):
    for model in base.__subclasses__():
        if model.__module__.startswith("kvfill."):
            yield from (*model.model_fields, *fields_of(model))


def test_every_field_of_a_result_is_documented():
    names = {*fields_of(Model), *COLUMNS}
    assert "requests_per_s_per_replica" in names
    assert undocumented(names, PAGES["formats.md"] + PAGES["api.md"]) == []


def test_the_python_api_is_documented():
    names = [*kvfill.measure.__all__, *fields_of(EngineConfig)]
    names += [field.name for field in fields(kvfill.measure.Progress)]
    assert undocumented(names, PAGES["api.md"]) == []


def test_the_readme_leads_to_every_page():
    assert [name for name in PAGES if f"(docs/{name}" not in PAGES["README.md"]] == ["README.md"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = target or page
        assert (folder / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (folder / target).read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings
            ]
