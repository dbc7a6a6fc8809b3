"""One worker's share of a starter, in its own machine's cache folder.

Workers need share no folder, and any number of engines may share one. A file is named by its
bytes, and the first manifest to arrive stands, so that all engines on a machine have one text.
"""

import fcntl
import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from platformdirs import user_cache_path

from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.manifest import (
    FILE_NAME,
    Manifest,
    PageFile,
    RecordedPrompt,
    read_manifest,
)
from kvfill.core.recording.page_file import FOLDER, prompt_id
from kvfill.core.recording.reader import RecordingReader
from kvfill.files import replace_file
from kvfill.text import size_text

DRAFT_PREFIX = "kvfill-starter-"


class StarterReader(RecordingReader):
    """It needs only the files of the rank that it is asked for."""

    def __init__(self, folder: Path, manifest: Manifest, passages: Sequence[bytes] = ()) -> None:
        super().__init__(folder, manifest)
        self._passages = {prompt_id(tokens): tokens for tokens in passages}

    def tokens(self, prompt: RecordedPrompt) -> bytes:
        return self._passages.get(prompt.id) or super().tokens(prompt)


class Store:
    def __init__(self, key: str, rank: int) -> None:
        self._root = Path(os.environ.get("KVFILL_CACHE") or user_cache_path("kvfill")) / "starters"
        self.folder, self._rank = self._root / key, rank

    def manifest(self) -> Manifest | None:
        with suppress(RecordingError, OSError):
            return read_manifest(self.folder)
        return None

    def holds(self, manifest: Manifest) -> bool:
        with suppress(RecordingError, OSError):
            return bool(StarterReader(self.folder, manifest).open_rank(self._rank, verify=True))
        return False

    def begin(self, num_bytes: int) -> bool:
        """Makes `staging`. Returns whether what is made will outlive this process."""
        is_cached = _has_room(self._root, num_bytes)
        parent = self._root if is_cached else Path(tempfile.gettempdir())
        if not (is_cached or _has_room(parent, num_bytes)):
            raise RecordingError(
                f"neither {self._root} nor {parent} can take its {size_text(num_bytes)}; "
                "KVFILL_CACHE names another folder"
            )
        with _locked(parent) if is_cached else nullcontext():
            _remove_abandoned(parent)
            # It goes when this object or this process does.
            self._draft = tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=parent)
            self.staging = Path(self._draft.name)
            self._lock = (self.staging / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.folder = self.folder if is_cached else self.staging / "starter"
        return is_cached

    def keep(self, staged: Sequence[PageFile]) -> None:
        (self.folder / FOLDER).mkdir(parents=True, exist_ok=True)
        with _locked(self.folder):
            for file in staged:
                source, target = self.staging / Path(file.path).name, self.folder / kept(file).path
                # Another engine may be serving from it, and would take a new one for a change.
                if not (target.is_file() and filecmp.cmp(source, target, shallow=False)):
                    source.replace(target)
        if not self.folder.is_relative_to(self.staging):
            self._draft.cleanup()

    def publish(self, manifest: Manifest, stale: Manifest | None) -> Manifest:
        """Returns the one that stands, which is another engine's if that came first."""
        with _locked(self.folder):
            found = self.manifest()
            if found not in (None, stale):
                return found
            replace_file(self.folder / FILE_NAME, manifest.to_json())
        return manifest

    def drop(self, ours: Manifest, standing: Manifest) -> None:
        needed = {file.path for prompt in standing.prompts for file in prompt.files}
        for path in {prompt.files[self._rank].path for prompt in ours.prompts} - needed:
            (self.folder / path).unlink(missing_ok=True)


def kept(staged: PageFile) -> PageFile:
    """Ranks that hold the same bytes then share one file."""
    return staged.model_copy(update={"path": f"{FOLDER}/{staged.sha256[:32]}.safetensors"})


def _has_room(folder: Path, num_bytes: int) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return shutil.disk_usage(folder).free > num_bytes
    except OSError:
        return False


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Only briefly: a rank that waits here holds up every step of its data-parallel peers."""
    with (folder / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _remove_abandoned(parent: Path) -> None:
    """What a killed engine left."""
    for path in parent.glob(f"{DRAFT_PREFIX}*/lock"):
        with suppress(OSError), path.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path.parent)
