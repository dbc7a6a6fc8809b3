"""The files in `--out`.

NAME.json                          a configuration's result, over all its starts
NAME.error.txt                     why the last attempt at it failed
starts/NAME.FINGERPRINT.N.json     one start's, which a second run takes if it is complete
report.html
"""

import fcntl
import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from kvfill.errors import KVFillError
from kvfill.measure.commands import load
from kvfill.measure.results.models import Measured
from kvfill.measure.results.saving import to_json, writable, write_text

LONGEST_STEM_BYTES = 160


class Folder:
    """One command at a time has it. A result in it is replaced only by a result."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self.path = path.expanduser()
        self.page = self.path / "report.html"
        self._starts = self.path / "starts"
        by_stem: dict[str, str] = {}
        for name in names:
            # Some file systems do not tell letter case apart.
            if (other := by_stem.setdefault(_stem(name).lower(), name)) != name:
                raise KVFillError(f"{other!r} and {name!r} would be saved in one file: rename one")
        files = [self.page, *(file for name in by_stem.values() for file in self._files_of(name))]
        if not self._starts.is_dir() and (taken := [file for file in files if file.exists()]):
            raise KVFillError(f"{taken[0]} would be overwritten: give --out another folder")
        try:
            self._starts.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise KVFillError(f"cannot write to {self.path}: {error.strerror}") from None
        writable(self.page)

    def __enter__(self) -> Self:
        self._lock = (self._starts / ".lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise KVFillError(f"another kvfill command is measuring into {self.path}") from None
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    def start(self, name: str, fingerprint: str, number: int) -> Path:
        return self._starts / f"{_stem(name)}.{fingerprint}.{number}.json"

    def keep(self, name: str, result: Measured | None, cause: str | None) -> bool:
        """Returns whether the result was kept. A part of one does not replace a whole one."""
        result_path, error_path = self._files_of(name)
        is_kept = result is not None and bool(result.complete or not is_complete(result_path))
        if result and is_kept:
            write_text(result_path, to_json(result))
        if cause:
            write_text(error_path, f"{cause}\n")
        elif is_kept:
            error_path.unlink(missing_ok=True)
        return is_kept

    def _files_of(self, name: str) -> tuple[Path, Path]:
        return self.path / f"{_stem(name)}.json", self.path / f"{_stem(name)}.error.txt"


def is_complete(path: Path) -> bool:
    with suppress(KVFillError):
        return bool(load(path).complete)
    return False


def _stem(name: str) -> str:
    stem = re.sub(r"^[.-]|[^\w.=,+-]", "_", name.replace(" ", ","))
    if len(data := stem.encode()) <= LONGEST_STEM_BYTES:
        return stem
    head = data[:LONGEST_STEM_BYTES].decode(errors="ignore")
    return f"{head}-{hashlib.sha256(data).hexdigest()[:8]}"
