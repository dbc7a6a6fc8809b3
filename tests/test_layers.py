"""Imports run one way."""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BASICS = ("torch", "kvfill.errors", "kvfill.log")
CORE = (*BASICS, "numpy", "pydantic", "kvfill.plugins", "kvfill.core")
# The first folder that holds a file decides what it may import.
ALLOWED = {
    "core/writer": (*BASICS, "numba", "llvmlite", "triton", "kvfill.core.writer"),
    "core/vllm": (*CORE, "vllm", "prometheus_client", "huggingface_hub"),
    "core": CORE,
    "plugins": (*BASICS, "pydantic", "pluggy", "pytest", "kvfill.plugins"),
    "strategies": ("torch", "pydantic", "kvfill.plugins", "kvfill.core.recording"),
}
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
        assert f"{module}.".startswith(allowed)
        assert folder == "core/vllm" or not module.startswith("kvfill.core.vllm")
        assert folder != "strategies" or not module.startswith("kvfill.plugins."), "not public"
