"""Imports run one way."""

import ast
import graphlib
import re
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import kvfill.measure
import kvfill.plugins

ROOT = Path(__file__).parents[1]
BASICS = ("torch", "kvfill.errors", "kvfill.files", "kvfill.log")
CORE = (*BASICS, "numpy", "pydantic", "kvfill.plugins", "kvfill.core")
MEASURE = (*BASICS[1:], "kvfill.text", "kvfill.measure", "numpy", "pydantic")
JOBS = (*MEASURE, "kvfill.core", "kvfill.plugins", "kvfill.strategies")
PACKAGE = ("kvfill", "kvfill.__version__", "kvfill.CONNECTOR_NAMES")
PAGE_FORMAT = [f"core/cache/{name}.py" for name in ("numbers", "codec", "page_format")]


def module_of(file):
    return "kvfill." + file.removeprefix("package/").removesuffix(".py").replace("/", ".")


RECORDING = (*BASICS, "kvfill.text", *map(module_of, PAGE_FORMAT), "kvfill.core.recording")
# The first folder that holds a file decides what it may import.
ALLOWED = {
    "core/writer": (*BASICS, "numpy", "numba", "llvmlite", "triton", "kvfill.core.writer"),
    "core/starter": (*CORE, "kvfill.text", "platformdirs"),
    "core/vllm": (*CORE, "kvfill.text", "vllm", "prometheus_client", "huggingface_hub"),
    # What a recording is made of lies below the contract, whose reader uses it.
    **dict.fromkeys(PAGE_FORMAT, ("torch", "pydantic", *map(module_of, PAGE_FORMAT))),
    "core/recording": (*RECORDING, "numpy", "pydantic"),
    "core": CORE,
    "plugins": (*RECORDING, "numpy", "pydantic", "pluggy", "pytest", "kvfill.plugins"),
    "strategies": ("torch", "pydantic", "kvfill.plugins"),
    "measure/engines/http": (*MEASURE, "vllm", "aiohttp", "prometheus_client", "kvfill.core"),
    "measure/engines": (*MEASURE, "vllm", "torch", "kvfill.core", "kvfill.plugins"),
    "measure/explain": (*MEASURE, "vllm", "torch", "matplotlib", "kvfill.core"),
    "measure/comparison": (*JOBS, "vllm", "torch", "matplotlib"),
    "measure/compiled.py": ("numba", "llvmlite"),
    "measure/sweep": (*MEASURE, "matplotlib"),
    "measure/sizing": (*MEASURE, "matplotlib"),
    "measure/fills": (*JOBS, "vllm"),
    "measure/deployments": JOBS,
    "measure/inputs": (*JOBS, "pyarrow"),
    "measure/results": (*MEASURE, "jinja2", "matplotlib"),
    "measure/configurations": (*MEASURE, "yaml"),
    "measure": MEASURE,
    "cli": (*MEASURE, "rich", "kvfill.cli", "kvfill.core", "kvfill.plugins"),
    "package": ("pydantic", "kvfill"),
}
MAY_USE_THE_CONNECTOR = (
    *("core/vllm", "measure/engines", "measure/engines/http", "measure/fills", "measure/explain"),
    *("measure/comparison", "measure/deployments", "cli", "package"),
)
# Each part of measure/ imports only those after it.
MEASURE_ORDER = [
    *("for_cli", "__init__", "api", "configurations", "commands"),
    *("comparison", "sizing", "sweep", "explain", "deployments", "fills", "engines", "inputs"),
    *("progress", "results", "backend", "config", "prompt_options", "config_types", "caveats"),
    "compiled",
]
COMMANDS = {"comparison", "sizing", "sweep"}
FILES = sorted(
    {file.relative_to(ROOT) for folder in ALLOWED for file in (ROOT / folder).rglob("*.py")}
)


def imports_of(file):
    for node in ast.walk(ast.parse((ROOT / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # A name that is imported from a package may be one of its modules.
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("file", FILES, ids=str)
def test_a_file_imports_only_what_its_folder_may(file):
    folder = next(folder for folder in ALLOWED if file.is_relative_to(folder))
    allowed = tuple(f"{name}." for name in (*ALLOWED[folder], *sys.stdlib_module_names))
    for module in imports_of(file):
        assert f"{module}.".startswith(allowed) or module in PACKAGE
        if module.startswith("kvfill.core.vllm"):
            assert folder in MAY_USE_THE_CONNECTOR
        if folder == "strategies" and module.startswith("kvfill.plugins."):
            assert module.removeprefix("kvfill.plugins.") in kvfill.plugins.__all__, "not public"


def in_measure(file):
    return [name for name in imports_of(file) if name.startswith("kvfill.measure.")]


@pytest.mark.parametrize("file", [f for f in FILES if f.parts[0] == "measure"], ids=str)
def test_the_parts_of_measure_import_in_one_order(file):
    ours = file.parts[1].removesuffix(".py")
    for module in in_measure(file):
        assert MEASURE_ORDER.index(module.split(".")[2]) >= MEASURE_ORDER.index(ours), module
        assert ours not in COMMANDS or module.split(".")[2] not in COMMANDS - {ours}, module


def graph_of(files):
    """`kvfill` itself hands out the connector lazily, so what it imports is left out."""
    modules = {module_of(str(file)).removesuffix(".__init__"): file for file in files}
    return {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports_of(file)}
        for module, file in modules.items()
        if module != "kvfill"
    }


def test_no_files_import_each_other_in_a_cycle():
    graphlib.TopologicalSorter(graph_of(FILES)).prepare()


@pytest.mark.parametrize("folder", ["cli", "core", "measure", "plugins", "strategies"])
def test_a_cycle_would_be_seen_in_any_folder(folder):
    graph = graph_of(FILES)
    importer, imported = next(
        (module, name)
        for module, names in graph.items()
        for name in sorted(names & graph.keys())
        if module.startswith(f"kvfill.{folder}.")
    )
    graph[imported].add(importer)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_a_wheel_has_every_folder():
    """An editable install finds a folder that is not listed, and a wheel lacks it."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {module_of(str(file)).rpartition(".")[0] for file in FILES}
    assert set(listed) == {"kvfill", *folders}


def test_the_command_line_uses_only_the_public_api_and_the_module_made_for_it():
    for file in (file for file in FILES if file.parts[0] == "cli"):
        for name in in_measure(file):
            assert name.split(".")[2] in (*kvfill.measure.__all__, "for_cli"), (file, name)


def test_no_two_classes_of_measure_share_a_name():
    names = Counter(
        node.name
        for file in FILES
        if file.parts[0] == "measure"
        for node in ast.parse((ROOT / file).read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def private_names_of_others(file):
    tree = ast.parse((ROOT / file).read_text())
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    named = {node.attr for node in attributes if getattr(node.value, "id", "") != "self"}
    named |= {module.rpartition(".")[2] for module in imports_of(file)}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        named |= {word.value for word in call.args if isinstance(word, ast.Constant)}
    private = {name for name in named if re.fullmatch(r"_[A-Za-z]\w+", str(name))}
    return private - ours - {"_replace", "_asdict", "_fields", "_total"}


def test_vllms_private_names_stand_only_in_the_two_compat_modules():
    found = {
        str(file): names
        for file in FILES
        if file.parts[0] == "measure" or file.is_relative_to("core/vllm")
        if (names := private_names_of_others(file) - {"_fntab"})  # That one is llvmlite's.
    }
    assert found.keys() == {"core/vllm/compat.py", "measure/engines/compat.py"}, found
