"""The files in `--out`.

NAME.json                          a configuration's result, over all its starts
NAME.error.txt                     or why it has none
starts/NAME.FINGERPRINT.N.json     one start's, which a second run takes if it is complete
report.html
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from kvfill.errors import KVFillError
from kvfill.measure.results.models import Result
from kvfill.measure.results.saving import to_json, writable, write_text

LONGEST_STEM_BYTES = 160


class Folder:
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

    def start(self, name: str, fingerprint: str, number: int) -> Path:
        return self._starts / f"{_stem(name)}.{fingerprint}.{number}.json"

    def keep(self, name: str, result: Result | None, cause: str | None) -> None:
        """What an earlier run left under this name goes, as it may be of other flags."""
        texts = to_json(result) if result else None, f"{cause}\n" if cause else None
        for path, text in zip(self._files_of(name), texts, strict=True):
            if text:
                write_text(path, text)
            else:
                path.unlink(missing_ok=True)

    def _files_of(self, name: str) -> tuple[Path, Path]:
        return self.path / f"{_stem(name)}.json", self.path / f"{_stem(name)}.error.txt"


def _stem(name: str) -> str:
    stem = re.sub(r"^[.-]|[^\w.=,+-]", "_", name.replace(" ", ","))
    if len(data := stem.encode()) <= LONGEST_STEM_BYTES:
        return stem
    head = data[:LONGEST_STEM_BYTES].decode(errors="ignore")
    return f"{head}-{hashlib.sha256(data).hexdigest()[:8]}"
