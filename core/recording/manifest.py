"""`manifest.json`: what a recording holds and what it is valid for."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from kvfill.core.cache.page_format import PageFormat
from kvfill.core.recording import format_1
from kvfill.core.recording.errors import RecordingError

FILE_NAME = "manifest.json"
FORMAT = "kvfill-recording"
VERSION = 2
MAX_MANIFEST_BYTES = 256 << 20
# Replay maps one file for each prompt, and Linux allows a process 65,530 mappings by default.
MAX_PROMPTS = 50_000
RANK_FACTORS = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


RankLayers = dict[str, PageFormat]


class PageFile(_Record):
    path: str
    bytes: PositiveInt
    sha256: str


class RecordedPrompt(_Record):
    id: str
    tokens: Annotated[int, Field(ge=2, lt=1 << 31)]
    files: list[PageFile]


class Manifest(_Record):
    format: Literal["kvfill-recording"] = "kvfill-recording"
    version: Literal[1, 2] = 2
    source: dict[str, str | None]
    valid_for: dict[str, Any]
    ranks: Annotated[list[RankLayers], Field(min_length=1)]
    prompts: Annotated[list[RecordedPrompt], Field(max_length=MAX_PROMPTS)]

    @property
    def has_state(self) -> bool:
        """Whether it holds a recurrent state, which is right for one length only."""
        return any(not layer.tokens_per_page for rank in self.ranks for layer in rank.values())

    def to_json(self) -> bytes:
        content = self.model_dump()
        if self.version == 1:  # One that is added to stays readable by the release that made it.
            content = self.model_dump(exclude_unset=True)
        return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode() + b"\n"

    def check_suits(self, rank: int, identity: Mapping[str, Any], layers: RankLayers) -> None:
        """Refuse an engine for which these pages would be wrong. It may lack recorded layers."""
        recorded = self.ranks[rank] if rank < len(self.ranks) else {}
        differences = _differences("", {k: self.valid_for.get(k) for k in identity}, identity)
        for name, layer in layers.items():
            if differences:
                break
            if name not in recorded:
                differences = [f"layer {name} is absent in the recording and present here"]
            else:
                theirs = recorded[name]
                if self.version == 1:
                    theirs = format_1.as_format_2(theirs, layer, layers.values())
                differences = _differences(f"{name}.", theirs.model_dump(), layer.model_dump())
        if differences:
            revision = self.source.get("revision")
            model = f"{self.source.get('model')}{f' at {revision}' if revision else ''}"
            raise RecordingError(
                f"the recording of {model} does not suit this engine: {'; '.join(differences[:6])}"
            )


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    if not path.is_file():
        problem = f"it has no {FILE_NAME}" if folder.is_dir() else "there is no such folder"
        raise RecordingError(f"{folder} is not a recording: {problem}")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise RecordingError(f"{path} is too large: the limit is {MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise RecordingError(f"{path} is not a kvfill manifest: its format is not {FORMAT!r}")
        if isinstance(content.get("version"), int) and content["version"] > VERSION:
            raise RecordingError(
                f"{path} has format version {content['version']}, newer than the {VERSION} that "
                "this kvfill reads: upgrade kvfill"
            )
        claimed = content.pop("checksum", None)
        manifest = Manifest.model_validate(content)
        _check_files(path, manifest)
        if claimed != _checksum(content):
            raise RecordingError(f"{path} fails its checksum: it was damaged or edited")
    except RecordingError:
        raise
    except ValidationError as error:
        problem = "{loc}: {msg}".format_map(error.errors()[0])
        raise RecordingError(f"{path} is malformed at {problem}") from None
    except RecursionError:
        raise RecordingError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise RecordingError(f"{path} is damaged: it is not valid JSON ({error})") from None
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None
    return manifest


def _check_files(path: Path, manifest: Manifest) -> None:
    sizes = [manifest.valid_for.get(factor, 1) for factor in RANK_FACTORS]
    ranks = math.prod(size for size in sizes if isinstance(size, int))
    listed = {len(manifest.ranks), *(len(prompt.files) for prompt in manifest.prompts)}
    if min(listed) < ranks:
        raise RecordingError(f"{path}: rank {min(listed)} is missing, of {ranks} ranks")
    if max(listed) > ranks:
        raise RecordingError(f"{path} lists {max(listed)} ranks, but was made with {ranks}")
    for file in (file for prompt in manifest.prompts for file in prompt.files):
        relative = PurePosixPath(file.path)
        if relative.is_absolute() or ".." in relative.parts or "\0" in file.path:
            raise RecordingError(f"{path} points outside its folder, at {file.path!r}")


def _checksum(content: Mapping[str, Any]) -> str:
    """Over the JSON's meaning, so that other line ends or a BOM change nothing."""
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _differences(prefix: str, recorded: Mapping[str, Any], here: Mapping[str, Any]) -> list[str]:
    found = []
    for key in dict.fromkeys([*here, *recorded]):
        ours, theirs = here.get(key), recorded.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            found += _differences(f"{prefix}{key}.", theirs, ours)
        elif ours != theirs:
            found.append(f"{prefix}{key} is {theirs!r} in the recording and {ours!r} here")
    return found
