"""From one config, `--vary` and `--configs` to a config for each name."""

import itertools
import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

from pydantic import ValidationError

from kvfill.errors import KVFillError
from kvfill.measure.config import MAX_CONFIGURATIONS, DeploymentConfig, Override
from kvfill.measure.config_types import flags_in
from kvfill.measure.configurations.config_files import Unquoted, read_config
from kvfill.measure.engines.options import split_options
from kvfill.text import first_problem

ConfigType = TypeVar("ConfigType", bound=DeploymentConfig)
Choice: TypeAlias = tuple[str, list[Override]]  # its part of a name, and what it changes
NULLS = ("", "~", "null", "Null", "NULL")
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+([eE][+-]?[0-9]+)?)?")


def named_configs(
    config: ConfigType,
    vary: Mapping[str, Sequence[object]],
    sets: str | Path | Mapping[str, object] | None,
) -> dict[str, ConfigType]:
    if config.out is None:
        raise KVFillError("several configurations need `out`, a folder for their results")
    if config.json_path or getattr(config, "csv_path", None):
        raise KVFillError(
            "each configuration's result is saved in --out, so leave out --json and --csv"
        )
    axes = [] if sets is None else [list(_named_sets(sets))]
    axes += [_varied(flag.lstrip("-"), values) for flag, values in vary.items()]
    if not (axes and all(axes)):
        raise KVFillError("there is no configuration: give values to vary, or named sets of flags")
    count = math.prod(map(len, axes))
    if count > MAX_CONFIGURATIONS:
        raise KVFillError(f"that makes {count} configurations; the limit is {MAX_CONFIGURATIONS}")
    named = {}
    for choices in itertools.product(*axes):
        name = " ".join(part for part, _ in choices)
        try:
            named[name] = _changed(config, [each for _, changes in choices for each in changes])
        except ValidationError as error:
            raise KVFillError(f"{name}: {first_problem(error)}") from None
        except ValueError as error:
            raise KVFillError(f"{name}: {error}") from None
    return named


def _varied(flag: str, values: Sequence[object]) -> list[Choice]:
    if isinstance(values, str):
        raise KVFillError(f"the values of {flag} must be a list, not {values!r}")
    overrides = [_override(flag, value)._replace(is_varied=True) for value in values]
    return [(f"{flag}={' '.join(each.values or ['default'])}", [each]) for each in overrides]


def _named_sets(given: str | Path | Mapping[str, object]) -> Iterator[Choice]:
    is_file = isinstance(given, str | Path)
    where, sets = (
        (given, read_config(str(given), keeps_text=True)) if is_file else ("configs", given)
    )
    if not isinstance(sets, Mapping) or not sets:
        raise KVFillError(f"{where} must hold names and their flags, as `tp2: -tp 2`")
    for name, flags in sets.items():
        try:
            if not name.strip():
                raise ValueError("a configuration needs a name")
            yield name, _overrides(flags)
        except ValueError as error:
            raise KVFillError(f"{where}, {name!r}: {error}") from None


def _overrides(flags: object) -> list[Override]:
    """Flags as in vLLM's own `--config` file, or as on a command line."""
    if _typed(flags) in (None, ""):
        return []
    if isinstance(flags, Mapping):
        return [_override(flag, value) for flag, value in flags.items()]
    lines = flags if isinstance(flags, list | tuple) else [flags]
    if lines and not _is_flag(lines[0]):
        raise ValueError(f"{lines[0]!r} is a value, and a name needs flags, as `block-size: 32`")
    words = [
        w for line in lines for w in (shlex.split(str(line)) if _is_flag(line) else [_word(line)])
    ]
    return [Override(each.spelling.lstrip("-"), each.values) for each in split_options(words)]


def _is_flag(line: object) -> bool:
    return isinstance(line, str) and line.lstrip().startswith("-")


def _override(flag: str, value: object) -> Override:
    flag = flag.strip().lstrip("-")
    if _typed(value) in (None, "", []):
        return Override(flag, None)
    if "." in flag and isinstance(_typed(value), bool | list):  # A key's value is JSON.
        return Override(flag, [json.dumps(_typed(value))])
    return Override(flag, list(map(_word, value if isinstance(value, list) else [value])))


def _word(value: object) -> str:
    return (
        json.dumps(_typed(value), default=str)
        if isinstance(value, dict | list | bool)
        else str(value)
    )


def _typed(value: object) -> object:
    """Within a flag's JSON, a YAML value is text unless JSON would spell it so too."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, Unquoted):
        return value
    if value in NULLS:
        return None
    is_json = value.lower() in ("true", "false") or NUMBER.fullmatch(value)
    return json.loads(value.lower()) if is_json else str(value)


def _changed(config: ConfigType, changes: Sequence[Override]) -> ConfigType:
    fields = {name: getattr(config, name) for name in config.model_fields_set}
    own, for_vllm = flags_in(type(config)), list(config.overrides)
    for change in changes:
        flag = f"--{change.flag.replace('_', '-').lower()}"
        if flag not in (*own, "--model"):
            for_vllm.append(change)
            continue
        if flag in own and not own[flag][1].may_vary:
            raise ValueError(f"{flag} must be the same for all, so give it on the command line")
        name, values = own[flag][0] if flag in own else "model", change.values
        fields.pop(name, None)
        if values is not None:
            fields[name] = values[0] if len(values) == 1 else values
    return type(config).model_validate(fields | {"overrides": for_vllm})
