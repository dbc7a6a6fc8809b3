"""Reads a config that is given inline or in a file, as JSON or YAML."""

import os
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from kvfill.errors import KVFillError
from kvfill.text import parse_json, read_text, without_repeats

MAX_CONFIG_BYTES = 1 << 20
MAX_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Types values as vLLM's reader does, and refuses a repeated key, which that would lose."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return without_repeats(
            [(str(key), value) for key, value in self.construct_pairs(node, deep)]
        )


class Unquoted(str):
    """A YAML value as it was typed, which may stand for a number or a switch."""


class _TextLoader(_Loader):
    """YAML itself would make `True` of `on`, and 42798 of `0123456`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_scalar(self, node: Any) -> Any:
        return (str if node.style else Unquoted)(super().construct_scalar(node))


def read_config(given: str, keeps_text: bool = False) -> Any:
    where, text = "the config", given
    if os.path.exists(os.path.expanduser(given)) or not re.search(r"[{\[]|:\s", given):
        where, text = given, read_text(Path(given).expanduser(), MAX_CONFIG_BYTES)
    if not text.strip():
        raise KVFillError(f"{where} is empty")
    suffix = Path(where).suffix.lower()
    looks_like_json = re.match(r'\s*\{\s*["}]', text) and suffix not in (".yaml", ".yml")
    if suffix == ".json" or looks_like_json:
        return parse_json(text, where)
    return _parse_yaml(text, where, _TextLoader if keeps_text else _Loader)


def _parse_yaml(text: str, where: str, loader: type[_Loader]) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ValueError(f"nested too deeply: the limit is {MAX_DEPTH} levels")
            if isinstance(event, yaml.AliasEvent):  # A few of them can expand to gigabytes.
                raise ValueError("aliases are not supported; write the value out")
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        raise KVFillError(f"{where}: not valid YAML: {error}") from None
