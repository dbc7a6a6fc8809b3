"""A batch of a file's rows, with a column for each field, whatever the file's format."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kvfill.errors import KVFillError
from kvfill.measure.inputs.fields import TEXTS, key_of, terms_of
from kvfill.measure.inputs.nested import Placed, requests_in
from kvfill.measure.inputs.shapes import input_keys
from kvfill.measure.inputs.source import Source
from kvfill.measure.prompt_options import PromptOptions

Array: TypeAlias = Any  # of pyarrow, which has no annotations
Bools: TypeAlias = NDArray[np.bool_]
MAX_DEPTH = 8
BATCH_RECORDS, BATCH_CHARS = 1024, 1 << 19
NESTED = "..."  # stands for an object or a list that is not empty


@dataclass(frozen=True)
class Rows:
    origin: str  # With a row's place after it, it says where that row is.
    places: Array
    fields: dict[str, list[Any] | Array]  # by names as written, such as `usage.promptTokens`
    objects: list[dict[str, Any]] | None = None  # the records of JSON, as they were
    are_cells: bool = False  # of CSV, where every value is text

    @classmethod
    def of(cls, origin: str, records: Sequence[Placed], are_cells: bool = False) -> Self:
        places, objects = [place for place, _ in records], [record for _, record in records]
        return cls(origin, as_array(places), fields_of(objects), objects, are_cells)

    def __len__(self) -> int:
        return len(self.places)

    def where(self, row: int) -> str:
        return f"{self.origin}{self.places[row]}"

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """How each key is spelled, which may differ between records."""
        names: dict[str, list[str]] = {}
        for name in self.fields:
            names.setdefault(key_of(name), []).append(name)
        return names

    def values(self, key: str) -> list[Any] | Array:
        first, *others = [self.fields[name] for name in self.names[key]]
        for other in others:
            pairs = list(zip(first, other, strict=True))
            for row in (row for row, pair in enumerate(pairs) if None not in pair):
                raise KVFillError(f"{self.where(row)}: the key {key!r} is given twice")
            first = [one if one is not None else another for one, another in pairs]
        return first

    def records(self) -> Iterator[Placed]:
        """Each with where it is in full."""
        objects = self.objects or pa.table(self.fields).to_pylist()
        return zip((f"{self.origin}{at}" for at in self.places.to_pylist()), objects, strict=True)

    def with_fields(self, more: dict[str, list[Any]]) -> Self:
        return replace(self, fields=self.fields | more)

    def take(self, which: Bools) -> Self:
        if which.all():
            return self

        def some(values: list[Any] | Array) -> Any:
            if isinstance(values, list):
                return list(itertools.compress(values, which))
            return values.filter(which)

        fields = {name: some(values) for name, values in self.fields.items()}
        objects = self.objects and some(self.objects)
        return replace(self, places=some(self.places), fields=fields, objects=objects)


def batches_of(records: Iterable[Placed], source: Source, options: PromptOptions) -> Iterator[Rows]:
    """A fault shows only after the rows before it, which may be all that are wanted."""
    origin, file = f"{source.path}, ", str(source.path)
    batch: list[Placed] = []
    budget, place, fault = source.budget.left, "", None
    try:
        for place, record in records:
            batch += requests_in(record, place, file, options)
            if len(batch) >= BATCH_RECORDS or budget - source.budget.left > BATCH_CHARS:
                yield Rows.of(origin, batch)
                batch, budget = [], source.budget.left
    except (KVFillError, UnicodeError) as error:
        fault = error
    except ValueError as error:
        fault = KVFillError(f"{origin}{place}: {error}")
    if batch:
        yield Rows.of(origin, batch)
    if fault:
        raise fault


def fields_of(records: list[dict[str, Any]], depth: int = 0) -> dict[str, list[Any]]:
    """Their fields, and under names such as `usage.prompt_tokens` those of the objects in them."""
    fields: dict[str, list[Any]] = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(records)):
        fields[name] = values = [record.get(name) for record in records]
        if depth < MAX_DEPTH and dict in set(map(type, values)):
            inner = fields_of([each if type(each) is dict else {} for each in values], depth + 1)
            fields |= {f"{name}.{key}": column for key, column in inner.items()}
    return fields


def gives_input(names: Iterable[str], options: PromptOptions) -> bool:
    """Whether one of these fields is known to hold a prompt or its length, or was named to."""
    keys = [key_of(name) for name in names]
    if options.prompt_field:
        return key_of(terms_of(options.prompt_field)[0]) in keys
    return bool(input_keys(keys)) or not set(keys).isdisjoint(map(key_of, TEXTS.split()))


def as_array(values: list[Any] | Array) -> Array:
    """Numbers stay numbers if all of them are. Anything else becomes text."""
    if not isinstance(values, list):
        return values
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {int, float} or (len(kinds) == 1 and kinds.isdisjoint((dict, list))):
        try:
            return pa.array(values)
        except (OverflowError, UnicodeError, pa.ArrowException):
            pass  # an integer beyond 64 bits, or half of a surrogate pair
    return pa.array(map(_as_text, values), pa.string(), size=len(values))


def _as_text(value: object) -> bytes | None:
    if isinstance(value, dict):
        return NESTED.encode() if any(value.values()) else None
    if isinstance(value, list):
        return NESTED.encode() if value else None
    return None if value is None else str(value).encode(errors="replace")


def as_words(array: Array) -> Array:
    """As text without the spaces around it."""
    if pa.types.is_nested(array.type):
        array = as_array(array.to_pylist())
    return pc.utf8_trim_whitespace(array.cast(pa.string()))


def as_values(array: Array) -> Array:
    """As words in lower case, where 200.0 is 200: pandas saves it so in a column with gaps."""
    return pc.replace_substring_regex(pc.utf8_lower(as_words(array)), r"^(\d+)[.,]00?$", r"\1")


def as_bools(array: Array) -> Bools:
    found: Bools = array.fill_null(False).to_numpy(zero_copy_only=False)
    return found
