"""Each row's lengths of input and output, from the fields that add up to them.

A count of cached or reasoning tokens is a part of the length beside it in some logs, and is to be
added to it in others. A total settles that, or else the shape, or else the user.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.inputs import fields
from kvfill.measure.inputs.columns import TEXT_LENGTH, Columns
from kvfill.measure.inputs.fields import OUTPUT_PARTS, is_part, key_of, matching, terms_of
from kvfill.measure.inputs.rows import Bools
from kvfill.measure.inputs.selection import command_for
from kvfill.measure.inputs.shapes import Shape, api_of, input_keys
from kvfill.measure.inputs.trace_table import Floats, Lengths
from kvfill.measure.prompt_options import PromptOptions

MAX_LENGTH = 1 << 31
MAX_PARTS = 8  # that are tried against a total, in every combination
NEGLIGIBLE = 0.02  # of a sum of tokens, or of the rows
# As in `prompt_tokens_details.cached_tokens`, which breaks down the count that it is named after.
BREAKDOWN = re.compile(r"(tokens?|prompt|completion)details\.")


@dataclass
class _Length:
    """The input or the output of the rows that count alike."""

    option: str  # that names its field
    keys: list[str]  # those that are summed in it so far
    values: Floats  # NaN in every other row
    declared: list[str] = field(default_factory=list)  # what its shape adds
    rivals: list[str] = field(default_factory=list)  # other fields that could be it
    is_named: bool = False
    is_final: bool = False  # The user gave the whole sum.


class CountReader:
    def __init__(
        self, columns: Columns, shape: Shape, kept: Bools, options: PromptOptions, path: Path
    ) -> None:
        self._columns, self._shape, self._kept = columns, shape, kept
        self._options, self._path = options, path
        self._is_text = TEXT_LENGTH in columns.names
        self.notices: list[str] = []
        # The sums that gave them, as they are written.
        self.input_sums: dict[str, None] = {}
        self.output_sums: dict[str, None] = {}

    def read(self) -> Lengths:
        """NaN where a row has none."""
        found: list[Lengths] = []
        for given in self._inputs():
            rules = self._rules_of(given.keys[0])
            made = self._output(~np.isnan(given.values), rules)
            given.declared = self._beside(given.keys, rules.input_adds)
            made.declared = self._beside(made.keys, rules.output_adds)
            for length in (given, made):
                self._require_no_rival(length)
            if not self._is_text:
                self._add_parts(given, made, rules)
            self.input_sums[self._sum(given.keys, " + ", "`")] = None
            if made.keys:
                self.output_sums[self._sum(made.keys, " + ", "`")] = None
            found.append((given.values, made.values))
        inputs, outputs = found[0] if found else (self._nothing(), self._nothing())
        for more_inputs, more_outputs in found[1:]:
            inputs, outputs = np.fmax(inputs, more_inputs), np.fmax(outputs, more_outputs)
        return inputs, outputs

    def _inputs(self) -> Iterator[_Length]:
        if self._is_text:
            yield _Length("prompt_field", [TEXT_LENGTH], self._counts(TEXT_LENGTH, self._kept))
        elif self._options.prompt_field:
            yield self._named("prompt_field", self._options.prompt_field, self._kept)
        else:
            keys = input_keys(self._columns.names)
            yield from self._alternatives("prompt_field", keys, self._kept)

    def _output(self, rows: Bools, rules: Shape) -> _Length:
        columns = self._columns
        if self._options.output_field:
            return self._named("output_field", self._options.output_field, rows)
        keys = columns.find(rules.output) or columns.find(fields.OUTPUTS, anywhere=True)
        # A limit says little of the output, so it serves only a file that has nothing better.
        limits = [] if keys else columns.find(fields.OUTPUT_LIMITS)
        first, *others = [*self._alternatives("output_field", keys or limits, rows)] or [
            _Length("output_field", [], self._nothing())
        ]
        for other in others:
            first.values = np.fmax(first.values, other.values)
            self.output_sums[self._sum(other.keys, " + ", "`")] = None
        first.rivals = [] if limits else first.rivals
        return first

    def _alternatives(self, option: str, keys: list[str], rows: Bools) -> Iterator[_Length]:
        """The first with counts, and any that no row has beside it, as in a log of two APIs."""
        has_counts = [key for key in keys if np.isfinite(self._columns.numbers(key)[rows]).any()]
        taken = np.zeros(len(rows), np.bool_)
        for key in has_counts or keys[:1]:
            has = self._columns.has(key) & rows
            if has.any() and not (has & taken).any():
                taken |= has
                rivals = [other for other in has_counts if other != key]
                yield _Length(option, [key], self._counts(key, has), rivals=rivals)

    def _named(self, option: str, flag: str, rows: Bools) -> _Length:
        terms = terms_of(flag)
        keys = [self._columns.named(term, self._path) for term in terms if term != "0"]
        length = _Length(option, [], self._nothing(), is_named=True, is_final=len(terms) > 1)
        for key in keys:
            self._add(length, key, self._counts(key, rows))
        return length

    def _rules_of(self, key: str) -> Shape:
        return self._shape if matching([key], self._shape.input) else api_of(key)

    def _beside(self, keys: list[str], names: str) -> list[str]:
        nest = keys[0].rpartition(".")[0] if keys else None
        found = self._columns.find(names, anywhere=True)
        return [key for key in found if key.rpartition(".")[0] == nest and key not in keys]

    def _require_no_rival(self, length: _Length) -> None:
        """Two fields that both have a length's name must agree, as they are or when completed."""

        def sums(key: str, rows: Bools) -> Floats:
            keys = [key, *self._beside([key], self._rules_of(key).input_adds)]
            return np.cumsum([np.nansum(self._columns.numbers(each)[rows]) for each in keys])

        for rival in () if self._shape.input else length.rivals:
            rows = ~np.isnan(length.values) & np.isfinite(self._columns.numbers(rival))
            ours, theirs = sums(length.keys[0], rows)[[0, -1]], sums(rival, rows)[[0, -1]]
            if not np.isclose(ours, theirs, rtol=NEGLIGIBLE).any():
                one, other = self._sum(length.keys), self._sum([rival])
                raise KVFillError(
                    f"{self._path}: `{one}` and `{other}` differ, and either could be the length. "
                    f"Choose the one that counts all of its tokens: {self._command(length, one)} "
                    f"or {self._command(length, other)}"
                )

    def _add_parts(self, given: _Length, made: _Length, rules: Shape) -> None:
        rows = ~np.isnan(given.values)
        parts = self._parts(given, made, rows)
        # One that exceeds the length beside it is no part of that, whatever else says so.
        too_large = {
            key
            for key, (length, counts) in parts.items()
            if np.count_nonzero(counts > length.values) > NEGLIGIBLE * np.count_nonzero(counts)
        }
        total = self._total_beside(given)
        if total:
            rows = self._add_by_total(total, given, made, parts, too_large)
        for key, (length, counts) in parts.items():
            if key in length.declared:
                self._add(length, key, np.where(rows, counts, np.nan))
        doubts: dict[str, list[str]] = {}
        for key, (length, counts) in parts.items():
            is_included = BREAKDOWN.search(key) or matching([key], rules.includes, anywhere=True)
            is_settled = key in length.declared or (is_included and key not in too_large)
            if not is_settled and counts[rows].any():
                doubts.setdefault(length.option, []).append(key)
        for length in (length for length in (given, made) if length.option in doubts):
            if not length.is_named:
                raise self._doubt(length, doubts[length.option], too_large)
            unused = self._sum(doubts[length.option], " and ", "`")
            self.notices.append(f"As you named `{self._sum(length.keys)}`, {unused} is not added.")
        if total and not (given.is_named and made.is_named):
            self._require_total_explained(total, given, made)

    def _parts(
        self, given: _Length, made: _Length, rows: Bools
    ) -> dict[str, tuple[_Length, Floats]]:
        """The counts that could change a length, with those that the shape adds first."""
        declared = [*given.declared, *made.declared]
        others = [key for key in self._columns.names if is_part(key) and key not in declared]
        parts: dict[str, tuple[_Length, Floats]] = {}
        for key in (*declared, *sorted(others)):
            is_output = key in made.declared or (key in others and OUTPUT_PARTS.search(key))
            length = made if is_output else given
            if length.is_final or not length.keys or key in (*given.keys, *made.keys):
                continue
            counts = self._counts(key, rows) if key in declared else self._columns.numbers(key)
            counts = np.where(rows & (counts > 0), counts, 0)
            # Logs keep copies of a response's usage, and flags of 0 and 1 under such names.
            is_copy = any(its is length and (counts == same).all() for its, same in parts.values())
            if counts.any() and (key in declared or (counts.max() > 1 and not is_copy)):
                parts[key] = length, counts
        return parts

    def _total_beside(self, given: _Length) -> str | None:
        return next(iter(self._beside(given.keys, fields.TOTALS)), None)

    def _add_by_total(
        self,
        total: str,
        given: _Length,
        made: _Length,
        parts: dict[str, tuple[_Length, Floats]],
        too_large: set[str],
    ) -> Bools:
        """In each row, the parts that make up its total. It returns the rows where none do."""
        missing = self._columns.numbers(total) - given.values - made.values
        open_rows = ~np.isnan(given.values)
        keys = list(parts)[:MAX_PARTS]
        sizes = range(len(keys) + 1)
        for some in (some for size in sizes for some in itertools.combinations(keys, size)):
            fits = open_rows & (missing == sum(parts[key][1] for key in some))
            for key in too_large.difference(some):
                fits &= parts[key][1] == 0
            for key in some if fits.any() else ():
                length, counts = parts[key]
                self._add(length, key, np.where(fits, counts, np.nan))
            open_rows &= ~fits
        return open_rows

    def _require_total_explained(self, total: str, given: _Length, made: _Length) -> None:
        missing = (self._columns.numbers(total) - given.values - made.values).clip(0)
        if np.nansum(missing) > NEGLIGIBLE * np.nansum(made.values) > 0:
            one, other = self._sum(given.keys), self._sum(made.keys)
            command = command_for(self._path, self._options, prompt_field=one, output_field=other)
            raise KVFillError(
                f"{self._columns.shown(total, int(np.nanargmax(missing)))}, which is more than "
                f"`{one}` and `{other}` together, so one of them may lack cached or reasoning "
                "tokens. Give each as a sum of its fields, such as --output-field A+B. Only if "
                f"they are whole as they are, run {command}"
            )

    def _doubt(self, length: _Length, keys: list[str], too_large: set[str]) -> KVFillError:
        main, parts = self._sum(length.keys), self._sum(keys, " and ", "`")
        larger = self._sum([key for key in keys if key in too_large], " and ", "`")
        hint = f"; it is often smaller than {larger}" if larger else ""
        return KVFillError(
            f"{self._path}: nothing shows whether `{main}` includes {parts}{hint}. If it leaves "
            f"that out, run {self._command(length, self._sum(length.keys + keys))}. "
            f"If it is whole as it is, run {self._command(length, main)}"
        )

    def _command(self, length: _Length, value: str) -> str:
        return command_for(self._path, self._options, **{length.option: value})

    def _add(self, length: _Length, key: str, counts: Floats) -> None:
        has = ~np.isnan(counts)
        length.values[has] = np.nan_to_num(length.values[has]) + counts[has]
        if key not in length.keys and (not length.keys or length.is_named or counts[has].any()):
            length.keys.append(key)

    def _counts(self, key: str, rows: Bools) -> Floats:
        counts = self._columns.numbers(key)
        counts[~rows] = np.nan
        is_wrong = (counts < 0) | (counts >= MAX_LENGTH) | (counts > np.floor(counts))
        # Beside a prompt in JSON, a key of such a name may hold something else, such as tokens.
        if self._is_text and not (self._columns.are_cells or self._options.output_field):
            counts[is_wrong] = np.nan
        elif is_wrong.any():
            raise KVFillError(
                f"{self._columns.shown(key, int(is_wrong.argmax()))}; write a count of tokens as "
                "a whole number, with no thousands separator"
            )
        return counts

    def _sum(self, keys: list[str], joint: str = "+", quote: str = "") -> str:
        return joint.join(f"{quote}{self._columns.names[key]}{quote}" for key in keys)

    def _nothing(self) -> Floats:
        return np.full(self._columns.size, np.nan)


def require_single_requests(
    columns: Columns, shape: Shape, kept: Bools, options: PromptOptions, path: Path
) -> None:
    """Totals have lost the lengths and the bursts that decide a result, so they are refused."""
    chosen = [key_of(each.partition("=")[0]) for each in options.only]
    # Whoever names a field that would have been found anyway has made a choice.
    is_settled = key_of(options.prompt_field or "") in input_keys(columns.names)
    for key in columns.find(shape.totals, fields.REQUEST_COUNTS):
        if fields.NO_REQUEST_COUNTS.search(key):
            continue
        several = kept & (columns.numbers(key) > 1)
        if not several.any() or (not shape.totals and (is_settled or key in chosen)):
            continue
        fact = f"{columns.shown(key, int(several.argmax()))}, so a row"
        need = "is the total of many requests. kvfill needs a log with a row for each request"
        if shape.totals:
            raise KVFillError(f"{fact} {need}")
        command = command_for(path, options, only=[*options.only, f"{columns.names[key]}=*"])
        raise KVFillError(f"{fact} probably {need}. Only if each row is one, run {command}")
