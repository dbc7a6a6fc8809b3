"""Keeps the result files up to date, so that however a measurement ends, nothing is lost."""

import gc
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Self

from kvfill.errors import KVFillError
from kvfill.measure.config import BenchConfig, SavedConfig
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.models import BenchResult, Result
from kvfill.measure.sizing.result import Measured
from kvfill.measure.sweep.csv import to_csv

Render = Callable[[Measured], str]


class Output(NamedTuple):
    path: Path
    render: Render
    replaceable: bool  # If not, as with a pipe, it is written once, at the end.


class ResultFiles:
    def __init__(self, config: SavedConfig) -> None:
        wanted: list[tuple[str | Path | None, Render]] = [
            (config.json_path, to_json),
            (config.csv_path if isinstance(config, BenchConfig) else None, _to_csv),
            (config.html_path, _to_html),
        ]
        paths = [(writable(path), render) for path, render in wanted if path is not None]
        self._outputs = [Output(path, render, _is_replaceable(path)) for path, render in paths]
        files = [output.path.resolve() for output in self._outputs if output.replaceable]
        if repeated := [file for file in files if files.count(file) > 1]:
            raise KVFillError(f"{repeated[0]} is named for two kinds of result")
        self._stale: list[Output] = []
        self.result: Measured | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._write(self._stale)

    def saving(self, on_progress: OnProgress) -> OnProgress:
        """A callback that saves each result before it passes the progress on."""

        def save_and_pass_on(progress: Progress) -> None:
            if progress.result is not None:
                self.result, self._stale = progress.result, list(self._outputs)
                self._write([output for output in self._outputs if output.replaceable])
            on_progress(progress)

        return save_and_pass_on

    def _write(self, outputs: list[Output]) -> None:
        """A file that fails does not keep the others from being written."""
        failures = []
        for output in list(outputs):
            assert self.result is not None
            try:
                write_text(output.path, output.render(self.result))
            except KVFillError as error:
                failures.append(str(error))
            self._stale.remove(output)
        if failures:
            raise KVFillError("; ".join(failures))


def write_text(path: Path, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    try:
        if _is_replaceable(path):
            replace_file(path.resolve(), data)
        else:
            with path.open("ab" if _is_descriptor(path) else "wb") as file:
                file.write(data)
    except OSError as error:
        raise KVFillError(f"cannot write {path}: {error.strerror}") from None


def require_no_input(output: Path | None, inputs: Iterable[Path]) -> None:
    if output and output.is_file() and any(output.samefile(each.expanduser()) for each in inputs):
        raise KVFillError(f"{output} is one of the results to read, so it cannot be written")


def writable(given: str | Path) -> Path:
    """Finds out before the engine starts, and leaves what is there as it is."""
    path = Path(given).expanduser()
    existed = path.exists()
    try:
        if not path.is_fifo():  # Closing one would end its reader.
            path.open("a").close()
    except OSError as error:
        raise KVFillError(f"cannot write {path}: {error.strerror}") from None
    if not existed:
        path.resolve().unlink()
    return path


def replace_file(path: Path, data: bytes) -> None:
    """A reader finds the old content or the new, whenever this process or the disk gives out."""
    draft = path.with_name(f".kvfill-{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _is_descriptor(path: Path) -> bool:
    names = Path("/dev/stdout"), Path("/dev/stderr")
    return path in names or path.parent.resolve() == Path("/dev/fd").resolve()


def _is_replaceable(path: Path) -> bool:
    is_special = _is_descriptor(path) or (path.exists() and not path.is_file())
    return not is_special and os.access(path.resolve().parent, os.W_OK)


def to_json(result: Result) -> str:
    return json.dumps(result.model_dump(), indent=2, allow_nan=False) + "\n"


def _to_csv(result: Measured) -> str:
    assert isinstance(result, BenchResult)
    return to_csv(result)


def _to_html(result: Measured) -> str:
    from kvfill.measure.results.page import to_html  # matplotlib is slow to import.

    page = to_html(result)
    gc.collect()  # The plots' garbage, which would otherwise be collected inside a timed step.
    return page
