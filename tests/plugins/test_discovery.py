import json
import subprocess
import sys

import pytest

from kvfill.cli.main import main
from kvfill.errors import StrategyError
from kvfill.plugins.discovery import discover, find_strategy

PLUGIN = """
from kvfill.plugins import Strategy, hookimpl

class Mine(Strategy):
    "Does my thing."
    name = {name!r}

@hookimpl
def kvfill_strategies():
    return [Mine]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip does."""

    def install(package, source):
        (tmp_path / f"{package}.py").write_text(source)
        info = tmp_path / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[kvfill]\n{package} = {package}\n")
        monkeypatch.syspath_prepend(tmp_path)
        discover.cache_clear()

    yield install
    discover.cache_clear()
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


def test_an_installed_plugin_is_listed_with_its_package(install, capsys):
    install("alpha", PLUGIN.format(name="mine"))
    assert find_strategy("mine").__module__ == "alpha"
    assert main(["strategies", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["strategies"]
    assert (listed["mine"]["package"], listed["mine"]["description"]) == ("alpha", "Does my thing.")
    assert listed["random"]["schema"]["properties"]["std"]["minimum"] == 0
    assert "passage_tokens" in listed["real"]["schema"]["properties"]
    assert main(["strategies"]) == 0
    assert ["value", "0.015", "The"] in [
        x.split()[:3] for x in capsys.readouterr().out.splitlines()
    ]


def test_two_plugins_with_one_name_are_both_named(install):
    install("alpha", PLUGIN.format(name="random"))
    with pytest.raises(StrategyError, match="'random' is provided by alpha and by kvfill"):
        find_strategy("random")
    assert find_strategy("constant").name == "constant"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        ("x = 1", "no @hookimpl kvfill_strategies"),
        (PLUGIN.format(name="x").replace("kvfill_strategies", "strategies"), "unknown hook"),
        (PLUGIN.format(name="x").replace("[Mine]", "[int]"), "not a subclass"),
        (PLUGIN.format(name=None), "needs a `name`"),
    ],
)
def test_a_broken_plugin_spares_the_others_and_shows_its_cause(source, cause, install, capsys):
    install("broken", source)
    assert find_strategy("random").name == "random"
    with pytest.raises(StrategyError, match=f"'broken' of broken failed to load: .*{cause}"):
        find_strategy("broken")
    assert main(["strategies"]) == 0
    assert cause in capsys.readouterr().err


def test_a_class_can_be_named_without_packaging():
    assert find_strategy("tests.support.plugins:Patterned").name == "patterned"
    with pytest.raises(StrategyError, match=r"AttributeError: .* has no attribute 'Nope'"):
        find_strategy("tests.support.plugins:Nope")


def test_the_contract_and_the_built_in_strategies_do_not_import_vllm():
    code = """
import sys, kvfill.plugins.testing, kvfill.plugins.discovery as discovery
assert not discovery.discover().problems
assert "vllm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
