"""Tells whether a saved result is still of the configuration that is asked for."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from kvfill import __version__
from kvfill.errors import KVFillError
from kvfill.measure.config import DeploymentConfig
from kvfill.measure.configurations.config_files import read_config
from kvfill.measure.configurations.source_files import source_files

# These change how a result is shown, and not what is measured.
NOT_MEASURED = {"verbose", "json_path", "csv_path", "html_path", "starts", "out"}
# The variables that choose an engine's kernels and devices.
VARIABLES = ("VLLM_", "NCCL_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
PACKAGES = ("vllm", "torch")
# A folder with more files than this, such as /, is taken to have changed.
MAX_FILES = 100_000
STRATEGY_BY_NAME = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*")


def fingerprint(config: DeploymentConfig, out: Path) -> str:
    """Of the flags, the files and code that they name, the environment and the hardware."""
    settings = config.model_dump(mode="json", exclude=NOT_MEASURED, exclude_unset=True)
    words = list(_words(settings))
    for word in words[:]:  # A `--config` file names files too.
        if word.endswith((".yaml", ".yml")):
            with suppress(KVFillError):
                words += _words(read_config(word, keeps_text=True))
    paths = [Path(path) for path in map(os.path.expanduser, words) if os.path.exists(path)]
    modules = [found[1] for found in map(STRATEGY_BY_NAME.fullmatch, words) if found]
    modules += [each.module for each in metadata.entry_points(group="kvfill")]
    facts = [
        settings,
        [_stamp(path, out) for path in [*paths, *source_files(modules)]],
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


def _stamp(path: Path, out: Path) -> object:
    """A file counts by its bytes. A checkpoint's are too many to read."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    stamps, out = {}, out.resolve()
    for folder, folders, names in os.walk(path.resolve(), followlinks=True):
        if Path(folder) == out:
            folders[:], names[:] = [], []
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        for each in (os.path.join(folder, name) for name in names):
            with suppress(OSError):
                stamps[each] = os.path.getsize(each), os.stat(each).st_mtime_ns
        if len(stamps) > MAX_FILES:
            return time.time_ns()
    return stamps


def _hardware() -> list[str]:
    pages = [
        *Path("/proc").glob("cpuinfo"),
        *Path("/proc/driver/nvidia").glob("gpus/*/information"),
    ]
    names = (re.findall(r"^(?:model name|Model)\s*:.*", page.read_text(), re.M) for page in pages)
    return sorted({name for found in names for name in found})
