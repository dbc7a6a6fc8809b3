"""Imports run one way."""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BASICS = ("torch", "kvfill.errors", "kvfill.log")
CORE = (*BASICS, "numpy", "pydantic", "kvfill.plugins", "kvfill.core")
RESULTS = ("kvfill.errors", "kvfill.text", "kvfill.measure")
MEASURE = (*RESULTS, "kvfill.log", "numpy", "pydantic")
PAGE_FORMAT = [f"core/cache/{name}.py" for name in ("numbers", "codec", "page_format")]


def module_of(file):
    return "kvfill." + file.removesuffix(".py").replace("/", ".")


RECORDING = (*BASICS, *map(module_of, PAGE_FORMAT), "kvfill.core.recording")
# The first folder that holds a file decides what it may import.
ALLOWED = {
    "core/writer": (*BASICS, "numba", "llvmlite", "triton", "kvfill.core.writer"),
    "core/vllm": (*CORE, "vllm", "prometheus_client", "huggingface_hub"),
    # What a recording is made of lies below the contract, whose reader uses it.
    **dict.fromkeys(PAGE_FORMAT, ("torch", "pydantic", *map(module_of, PAGE_FORMAT))),
    "core/recording": (*RECORDING, "numpy", "pydantic", "kvfill.text"),
    "core": CORE,
    "plugins": (*RECORDING, "pydantic", "pluggy", "pytest", "kvfill.plugins"),
    "strategies": ("torch", "pydantic", "kvfill.plugins"),
    "measure/backends/server": (*MEASURE, "vllm", "aiohttp", "prometheus_client", "kvfill.core"),
    "measure/backends": (
        *MEASURE,
        "vllm",
        "torch",
        "aiohttp",
        "platformdirs",
        "kvfill.core",
        "kvfill.plugins",
    ),
    "measure/prompts": (*MEASURE, "pyarrow"),
    "measure/reports": (*RESULTS, "jinja2", "matplotlib"),
    "measure": (*MEASURE, "kvfill.core", "kvfill.plugins", "kvfill.strategies"),
    "cli": (*RESULTS, "pydantic", "rich", "yaml", "kvfill.cli", "kvfill.core", "kvfill.plugins"),
}
MAY_USE_THE_CONNECTOR = ("core/vllm", "measure/backends", "measure/backends/server")
# It holds no vLLM, but it is the connector's own.
REAL_PREFILL = "kvfill.core.vllm.real_prefill"
FILES = sorted(
    {file.relative_to(ROOT) for folder in ALLOWED for file in (ROOT / folder).rglob("*.py")}
)


def imports_of(file):
    for node in ast.walk(ast.parse((ROOT / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("file", FILES, ids=str)
def test_a_file_imports_only_what_its_folder_may(file):
    folder = next(folder for folder in ALLOWED if file.is_relative_to(folder))
    allowed = tuple(f"{name}." for name in (*ALLOWED[folder], *sys.stdlib_module_names))
    for module in imports_of(file):
        assert f"{module}.".startswith(allowed) or module == "kvfill"
        if module.startswith("kvfill.core.vllm") and module != REAL_PREFILL:
            assert folder in MAY_USE_THE_CONNECTOR
        assert folder != "strategies" or not module.startswith("kvfill.plugins."), "not public"


@pytest.mark.parametrize("name", ["backend", "caveats", "sweep", "timing", "workload"])
def test_a_sweep_sees_an_engine_only_through_the_backend_interface(name):
    assert not any("backends" in module for module in imports_of(f"measure/{name}.py"))
