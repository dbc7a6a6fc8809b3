"""`manifest.json`: what a recording holds and what it is valid for."""

import hashlib
import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from kvfill.core.cache.page_format import CODEC_FIELDS, Count, PageFormat
from kvfill.core.recording import format_1
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.format_1 import NOT_IN_FORMAT_1
from kvfill.core.recording.rotary import RotaryLayers, RotaryRule
from kvfill.text import first_problem

FILE_NAME = "manifest.json"
FORMAT = "kvfill-recording"
VERSION = 2
MAX_MANIFEST_BYTES = 256 << 20
# Replay maps one file for each prompt, and Linux allows a process 65,530 mappings by default.
MAX_PROMPTS = 50_000
RANK_FACTORS = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class StoredLayer(PageFormat):
    """A layer on one rank, and which of its pages the rank's files hold."""

    stored_in_rank: NonNegativeInt | None = None  # another rank, whose files hold them instead
    final_window: Count | None = None  # only the pages of so many last tokens

    @property
    def page_format(self) -> PageFormat:
        return PageFormat(**self.model_dump(include=set(PageFormat.model_fields)))

    def stored_pages(self, prompt_tokens: int) -> range:
        """Their positions in the prompt."""
        before_window = max(0, prompt_tokens - 1 - (self.final_window or prompt_tokens))
        return range(before_window // (self.tokens_per_page or 1), self.pages_for(prompt_tokens))

    def can_cut(self, prompt_tokens: int) -> bool:
        keeps_all = prompt_tokens - 1 <= (self.final_window or prompt_tokens)
        return bool(self.tokens_per_page) and keeps_all

    def can_follow(self, rule: RotaryRule) -> bool:
        in_keys = self.has_movable_tokens and rule.channels.stop <= self.key_channels
        return in_keys and self.codec.within_one_section(rule.channels)


RankLayers = dict[str, StoredLayer]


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
    rotary: list[RotaryLayers] | None = None  # None if the rules were never looked for

    @cached_property
    def rotary_rules(self) -> dict[str, RotaryRule]:
        """By layer. One whose rule is unknown is absent."""
        return {name: rule for rule in self.rotary or [] for name in rule.layers}

    @property
    def tensor_parallel_size(self) -> int:
        return int(self.valid_for.get("tensor_parallel_size", 1))

    def holder_of(self, rank: int, layer: str) -> int:
        """The rank whose files hold this rank's pages of a layer."""
        other = self.ranks[rank][layer].stored_in_rank
        return rank if other is None else other

    def can_cut(self, prompt: RecordedPrompt) -> bool:
        """Whether its KV is right for a prefix too, and not only for its whole length."""
        return all(layer.can_cut(prompt.tokens) for layer in self._limiting_layers)

    @cached_property
    def _limiting_layers(self) -> list[StoredLayer]:
        layers = (layer for rank in self.ranks for layer in rank.values())
        return list({(bool(one.tokens_per_page), one.final_window): one for one in layers}.values())

    def to_json(self) -> bytes:
        content = self.model_dump()
        return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode() + b"\n"

    def unchecked(self, identity: Mapping[str, Any]) -> list[str]:
        """What an engine can tell of itself and this recording cannot be compared with."""
        lacking = (key for key in NOT_IN_FORMAT_1 if key in identity and key not in self.valid_for)
        return [NOT_IN_FORMAT_1[key] for key in lacking] if self.version == 1 else []

    def identity_differences(self, identity: Mapping[str, Any]) -> list[str]:
        unknown = NOT_IN_FORMAT_1.keys() - self.valid_for.keys() if self.version == 1 else set()
        here = {key: value for key, value in identity.items() if key not in unknown}
        return _differences("", {key: self.valid_for.get(key) for key in here}, here)

    def check_suits(
        self, rank: int, identity: Mapping[str, Any], layers: Mapping[str, PageFormat]
    ) -> None:
        """Refuse an engine for which these pages would be wrong. It may lack recorded layers."""
        recorded = self.ranks[rank] if rank < len(self.ranks) else {}
        differences = self.identity_differences(identity)
        for name, layer in layers.items():
            if differences:
                break
            if name not in recorded:
                differences = [f"layer {name} is absent in the recording and present here"]
            else:
                theirs = recorded[name].page_format
                if theirs.format == "opaque":  # A later release may have a codec for these bytes.
                    theirs = theirs.model_copy(update=layer.model_dump(include=CODEC_FIELDS))
                if self.version == 1:
                    theirs = format_1.as_format_2(theirs, layer, layers.values())
                elif theirs.has_common_order and layer.has_common_order:
                    theirs = theirs.model_copy(update={"backend": layer.backend})
                here = layer.model_dump(include=set(PageFormat.model_fields))
                differences = _differences(f"{name}.", theirs.model_dump(), here)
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
        raise RecordingError(f"{path} is malformed: {first_problem(error)}") from None
    except RecursionError:
        raise RecordingError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise RecordingError(f"{path} is damaged: it is not valid JSON ({error})") from None
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None
    return manifest


def _check_files(path: Path, manifest: Manifest) -> None:
    sizes = [manifest.valid_for.get(factor, 1) for factor in RANK_FACTORS]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise RecordingError(f"{path} is malformed at valid_for: a parallel size is not a count")
    ranks = math.prod(sizes)
    listed = {len(manifest.ranks), *(len(prompt.files) for prompt in manifest.prompts)}
    if min(listed) < ranks:
        raise RecordingError(f"{path}: rank {min(listed)} is missing, of {ranks} ranks")
    if max(listed) > ranks:
        raise RecordingError(f"{path} lists {max(listed)} ranks, but was made with {ranks}")
    for layers in manifest.ranks:
        for name, layer in layers.items():
            if (rule := manifest.rotary_rules.get(name)) and not layer.can_follow(rule):
                raise RecordingError(f"{path}: the rotary rule of {name} does not fit its keys")
            if (holder := layer.stored_in_rank) is not None:
                held = manifest.ranks[holder].get(name) if holder < ranks else None
                if held != layer.model_copy(update={"stored_in_rank": None}):
                    raise RecordingError(f"{path}: rank {holder} does not hold {name}")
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
