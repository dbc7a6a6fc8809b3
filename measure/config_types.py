"""The types of the configs' fields. Each also takes its value as a command line spells it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    Tag,
)

from kvfill.text import parse_json

UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}


@dataclass(frozen=True)
class Flag:
    """Makes a field a flag of its command. One with no `metavar` is a switch."""

    metavar: str | None
    meaning: str
    name: str | None = None  # where it is not the field's own
    short: str | None = None  # another name
    repeats: bool = False  # Each use adds an item.
    group: str | None = None
    may_vary: bool = False  # The others say how to measure, which a ranking needs to be the same.


def flags_in(config: type[BaseModel]) -> dict[str, tuple[str, Flag]]:
    """Each flag's field and declaration, by the flag's name."""
    return {
        flag.name or f"--{name.replace('_', '-')}": (name, flag)
        for name, field in config.model_fields.items()
        for flag in field.metadata
        if isinstance(flag, Flag)
    }


def _count(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"([0-9]{1,12})([km]?)", value.strip().lower())
    if not match:
        raise ValueError("it is not a whole number, such as 512 or 2k")
    return int(match[1]) * UNITS[match[2]]


def _items(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _ends(value: object) -> object:
    return value.split("..", 1) if isinstance(value, str) and ".." in value else value


def _ascending(ends: tuple[int, int]) -> tuple[int, int]:
    if ends[0] > ends[1]:
        raise ValueError("a range names its shortest length first")
    return ends


def _percentile(value: object) -> object:
    return value.strip().lower().removeprefix("p") if isinstance(value, str) else value


def _strategy(value: object) -> object:
    is_json = isinstance(value, str) and value.lstrip().startswith(("{", '"'))
    return parse_json(str(value), "the strategy") if is_json else value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_lower)
Count: TypeAlias = Annotated[int, Field(ge=1), BeforeValidator(_count)]
Length: TypeAlias = Annotated[int, Field(ge=2), BeforeValidator(_count)]
LengthRange: TypeAlias = Annotated[
    tuple[Length, Length], BeforeValidator(_ends), AfterValidator(_ascending)
]
Context: TypeAlias = Annotated[
    Annotated[Length, Tag("length")] | Annotated[LengthRange, Tag("range")],
    Discriminator(lambda value: "range" if isinstance(_ends(value), list | tuple) else "length"),
]
Counts: TypeAlias = Annotated[Sequence[Count], Field(min_length=1), BeforeValidator(_items)]
Contexts: TypeAlias = Annotated[Sequence[Context], Field(min_length=1), BeforeValidator(_items)]
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# 0.99 is a mistake.
Percentile: TypeAlias = Annotated[float, Field(gt=1, lt=100), BeforeValidator(_percentile)]
# A name, or an object with a name and options, as the connector's `strategy` key takes it.
StrategyChoice: TypeAlias = Annotated[str | dict[str, JsonValue], BeforeValidator(_strategy)]
