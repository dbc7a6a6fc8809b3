"""Adds prompts to a recording's folder so that a reader sees each one whole or not at all."""

import fcntl
import os
import shutil
import tempfile
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from kvfill.core.recording import page_file
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.manifest import (
    FILE_NAME,
    FORMAT,
    Manifest,
    PageFile,
    RankLayers,
    RecordedPrompt,
)
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.rotary import RotaryLayers
from kvfill.files import DRAFT_PREFIX, replace_file
from kvfill.text import size_text

# For each file: its last block on disk, and its lines in the old manifest and the new one.
FILE_OVERHEAD = 8192


class RecordingFolder:
    """The one writer of a folder. Files are made in `staging`; the manifest makes them count."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._prompts: dict[str, RecordedPrompt] = {}
        self._unlisted_bytes = self._manifest_bytes = 0

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.folder, os.O_RDONLY)
        try:
            self._take_over()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            shutil.rmtree(self.staging, ignore_errors=True)  # First, as the disk may be full.
            self.flush()
        finally:
            os.close(self._lock)

    def begin(
        self,
        source: dict[str, str | None],
        identity: Mapping[str, Any],
        ranks: list[RankLayers],
        version: Literal[1, 2] = 2,
    ) -> None:
        """Start a recording for this engine, or make sure that the one here suits it."""
        if self._existing is None or not self._prompts:
            fields = {"source": source, "valid_for": dict(identity), "ranks": ranks, "prompts": []}
            self._base = Manifest.model_validate({"format": FORMAT, "version": version} | fields)
            self._publish()
        else:
            self._base = self._existing.manifest
            for rank, layers in enumerate(ranks):
                self._base.check_suits(rank, identity, layers)
                if lacking := self._base.ranks[rank].keys() - layers.keys():
                    raise RecordingError(
                        f"cannot add to {self.folder}: it holds {min(lacking)}, which this "
                        "engine does not have"
                    )
        (self.folder / page_file.FOLDER).mkdir(exist_ok=True)

    @property
    def ranks(self) -> list[RankLayers]:
        """How its files are laid out, which for one that is added to is how they were."""
        return self._base.ranks

    @property
    def lacks_rotary_rules(self) -> bool:
        return self._base.rotary is None

    def set_rotary_rules(self, rules: list[RotaryLayers]) -> None:
        self._base = Manifest.model_validate(self._base.model_dump() | {"rotary": rules})
        self._publish()

    def require_room(self, num_bytes: int, num_files: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if num_bytes + FILE_OVERHEAD * num_files > free:
            raise RecordingError(
                f"not enough disk space in {self.folder}: the recording needs "
                f"{size_text(num_bytes)}, and {size_text(free)} is free"
            )

    def __len__(self) -> int:
        return len(self._prompts)

    def __contains__(self, prompt_id: str) -> bool:
        return prompt_id in self._prompts

    def prompts(self) -> list[list[int]]:
        """Those that were here before."""
        if self._existing is None:
            return []
        recorded = self._existing.manifest.prompts
        return [array("i", self._existing.tokens(prompt)).tolist() for prompt in recorded]

    def damage(self, prompt_id: str) -> str | None:
        """What is wrong with a prompt that was here before, if anything."""
        assert self._existing is not None
        prompt = self._prompts[prompt_id]
        try:
            for rank in range(len(prompt.files)):
                self._existing.open(prompt, rank, verify=True)
        except RecordingError as error:
            return str(error)
        return None

    def add(self, prompt_id: str, tokens: int, files: Sequence[PageFile]) -> None:
        # Ranks that hold the same bytes share one file.
        distinct: dict[str, PageFile] = {}
        for file in files:
            staged = self.staging / Path(file.path).name
            if distinct.setdefault(file.sha256, file) is file:
                staged.replace(self.folder / file.path)
            else:
                staged.unlink()
        files = [distinct[file.sha256] for file in files]
        self._prompts[prompt_id] = RecordedPrompt(id=prompt_id, tokens=tokens, files=list(files))
        self._unlisted_bytes += sum(file.bytes for file in distinct.values())
        # Never rewriting more than was just recorded keeps the total linear. A real prompt's KV
        # is larger than the manifest, so it is listed at once.
        if self._unlisted_bytes >= self._manifest_bytes:
            self._publish()

    def flush(self) -> None:
        """Let readers see every prompt that has been added."""
        if self._unlisted_bytes:
            self._publish()

    def _take_over(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RecordingError(f"another process is recording into {self.folder}") from None
        pages = list(self.folder.glob(f"{page_file.FOLDER}/*.rank*.safetensors"))
        self._existing = None
        if pages or (self.folder / FILE_NAME).exists():
            self._existing = RecordingReader(self.folder)
            self._prompts = {prompt.id: prompt for prompt in self._existing.manifest.prompts}
        # What a killed writer left behind.
        listed = {self.folder / f.path for prompt in self._prompts.values() for f in prompt.files}
        for orphan in set(pages) - listed:
            orphan.unlink()
        for leftover in self.folder.glob(f"{DRAFT_PREFIX}*"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        # A name of its own, in case that writer's workers are still running.
        self.staging = Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=self.folder.resolve()))

    def _publish(self) -> None:
        manifest = self._base.model_copy(update={"prompts": list(self._prompts.values())})
        content = manifest.to_json()
        if self._prompts:
            _sync_folder(self.folder / page_file.FOLDER)
        replace_file(self.folder / FILE_NAME, content)
        _sync_folder(self.folder)
        self._unlisted_bytes, self._manifest_bytes = 0, len(content)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
