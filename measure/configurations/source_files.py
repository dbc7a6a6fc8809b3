"""Finds a strategy's code without importing it, which would take torch."""

import ast
import importlib.util
import site
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path


def source_files(modules: Iterable[str]) -> list[Path]:
    """Of these modules' packages, and of what they import that is not an installed library."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    named = {module.partition(".")[0] for module in modules} - {"kvfill"}
    waiting, seen, files = sorted(named), {"kvfill", *named}, []
    while waiting:
        name = waiting.pop()
        for file in _files_of(name):
            if name not in named and any(map(file.is_relative_to, libraries)):
                break
            files.append(file)
            waiting += _imports_of(file) - seen
            seen.update(waiting)
    return sorted(files)


def _files_of(name: str) -> Iterator[Path]:
    with suppress(ValueError, ImportError):
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations:
            for folder in spec.submodule_search_locations:
                yield from Path(folder).rglob("*.py")
        elif spec and spec.has_location and spec.origin:
            yield Path(spec.origin)


def _imports_of(file: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, OSError):  # Importing it will say so.
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    return {name.partition(".")[0] for name in names}
