"""Tells whether a saved result is still of the configuration that is asked for."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from kvfill import __version__
from kvfill.measure.config import DeploymentConfig

# These change how a result is shown, and not what is measured.
NOT_MEASURED = {"verbose", "json_path", "csv_path", "html_path"}
# The variables that choose an engine's kernels and devices.
VARIABLES = ("VLLM_", "NCCL_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
PACKAGES = ("vllm", "torch")


def fingerprint(config: DeploymentConfig, out: Path) -> str:
    """Of the flags, the files that they name, the environment, the versions and the hardware."""
    settings = config.model_dump(mode="json", exclude=NOT_MEASURED, exclude_defaults=True)
    paths = [os.path.expanduser(word) for word in _words(settings) if word]
    facts = [
        settings,
        [_stamp(Path(path)) for path in paths if os.path.exists(path) and not out.samefile(path)],
        {name: value for name, value in os.environ.items() if name.startswith(VARIABLES)},
        [__version__, *(each.version for p in PACKAGES for each in metadata.distributions(name=p))],
        _hardware(),
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def _words(value: object) -> Iterator[str]:
    """All that could be a path, also after a flag's `=` and inside its JSON."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _words(each)
    elif isinstance(value, str):
        word = value.partition("=")[2] if value.startswith("-") else value
        yield word
        if word.startswith("{"):
            with suppress(ValueError, RecursionError):  # vLLM will say what is wrong with it.
                yield from _words(json.loads(word))


def _stamp(path: Path) -> object:
    """A file counts by its bytes. A checkpoint's are too many to read."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    files = {each.name: each.stat() for each in path.glob("*") if each.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in files.items()}


def _hardware() -> list[str]:
    pages = [
        *Path("/proc").glob("cpuinfo"),
        *Path("/proc/driver/nvidia").glob("gpus/*/information"),
    ]
    names = (re.findall(r"^(?:model name|Model)\s*:.*", page.read_text(), re.M) for page in pages)
    return sorted({name for found in names for name in found})
