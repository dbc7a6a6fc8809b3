"""Keeps the result files up to date, so that however a measurement ends, nothing is lost."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

from kvfill.errors import KVFillError
from kvfill.files import replace_file
from kvfill.measure.results.models import Measured, Result

Render = Callable[[Any], str]  # of a result


class Output(NamedTuple):
    path: Path
    render: Render
    replaceable: bool  # If not, as with a pipe, it is written once, at the end.


class ResultFiles:
    def __init__(self, wanted: Iterable[tuple[str | Path | None, Render]]) -> None:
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

    def save(self, result: Measured) -> None:
        self.result, self._stale = result, list(self._outputs)
        self._write([output for output in self._outputs if output.replaceable])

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
    if (
        output
        and output.is_file()
        and output.resolve() in [each.expanduser().resolve() for each in inputs]
    ):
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


def _is_descriptor(path: Path) -> bool:
    names = Path("/dev/stdout"), Path("/dev/stderr")
    return path in names or path.parent.resolve() == Path("/dev/fd").resolve()


def _is_replaceable(path: Path) -> bool:
    is_special = _is_descriptor(path) or (path.exists() and not path.is_file())
    return not is_special and os.access(path.resolve().parent, os.W_OK)


def to_json(result: Result) -> str:
    return json.dumps(result.model_dump(mode="json"), indent=2, allow_nan=False) + "\n"
