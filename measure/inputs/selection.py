"""Which rows of a file are requests, and why the others are left out."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kvfill.errors import KVFillError
from kvfill.measure.inputs import fields
from kvfill.measure.inputs.columns import MAY_BE_A_STATUS, NO_LABEL, ROW_OF_TOTALS, Columns
from kvfill.measure.inputs.fields import PLACEHOLDERS, key_of, listed, no_such_field
from kvfill.measure.inputs.rows import Bools, Rows, as_array, as_bools, as_values, as_words
from kvfill.measure.inputs.shapes import Shape
from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.prompt_options import PromptOptions
from kvfill.text import counted

FAILED, OTHER_EVENT, NO_COUNT = "a failed call", "another kind of event", "no count of tokens"
REPEAT, TOTALS = "a repeat of a response", "a row of totals"
STRAY, NOT_CHOSEN, OUTSIDE = "far in time from all others", "not in --only", "outside the period"
FAILED_STATUS = (
    r"[45]\d\d\b.*|.*(fail|error|time.?out|timed.?out|rate.?limit|reject|throttl|denied).*"
)
NO_GENERATION = ".*(embed|rerank|moderation).*"  # They count input, and decode nothing.
FALSE = "false|no|0"
NO_ERROR = rf"{FALSE}|ok|success|2\d\d|\[\]|\{{\}}"
MAX_NAMED = 5
LONGEST_RESPONSE = 3600  # seconds; an ID that comes again any later has been used again
ANY_VALUE = "*"


@dataclass
class LeftOut:
    counts: dict[str, int] = field(default_factory=dict)  # of rows, by the reason
    places: dict[str, list[str]] = field(default_factory=dict)  # of the first of them

    def add(self, reason: str, count: int, places: list[str]) -> None:
        if count:
            self.counts[reason] = self.counts.get(reason, 0) + count
            self.places.setdefault(reason, places)

    def extend(self, other: "LeftOut") -> None:
        for reason, count in other.counts.items():
            self.add(reason, count, other.places[reason])

    def in_words(self, path: Path) -> str:
        reasons = []
        for reason, count in self.counts.items():
            places = [place.removeprefix(f"{path}, ") for place in self.places[reason]]
            first = "first " if len(places) < count else ""
            reasons.append(f"{count} as {reason} ({first}{'; '.join(places)})")
        return f"{counted(sum(self.counts.values()), 'row')}: {', '.join(reasons)}"


class Selection:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.kept: Bools = np.ones(columns.size, np.bool_)
        self.left_out = LeftOut()

    def drop(self, which: Bools, reason: str) -> None:
        rows = np.flatnonzero(which & self.kept)
        named = rows[: MAX_NAMED if reason == STRAY else 1]
        self.left_out.add(reason, len(rows), [self._columns.where(row) for row in named])
        self.kept[rows] = False

    def drop_failures_and_events(self, shape: Shape) -> None:
        columns = self._columns
        for key in columns.find(ROW_OF_TOTALS):
            self.drop(columns.matches(key, "true"), TOTALS)
        for name, values in shape.requests.items():
            for key in columns.find(name)[:1]:
                self.drop(columns.has(key) & ~columns.matches(key, values), OTHER_EVENT)
        for key in columns.find(fields.KINDS, fields.MODELS):
            self.drop(columns.matches(key, NO_GENERATION), OTHER_EVENT)
        for key in _statuses(columns):
            self.drop(columns.matches(key, FAILED_STATUS), FAILED)
        for names, values in {fields.SUCCESSES: FALSE, **shape.failures}.items():
            for key in columns.find(names):
                self.drop(columns.matches(key, values), FAILED)
        for key in columns.find(fields.ERRORS):
            self.drop(columns.has(key) & ~columns.matches(key, NO_ERROR), FAILED)

    def drop_repeats(
        self, shape: Shape, inputs: Floats, outputs: Floats, times: Floats | None
    ) -> None:
        """Of the rows of one response the earliest stays, and gets the longest of their outputs."""
        columns = self._columns
        for key in columns.find(shape.response_id, fields.RESPONSE_IDS):
            [ids], _ = columns.labels(key)
            rows = np.flatnonzero(self.kept & (ids != NO_LABEL))
            if len(rows):
                break
        else:
            return
        rows = rows[np.bincount(ids[rows])[ids[rows]] > 1]
        if not len(rows):
            return
        # A counter starts again in each file or process, so it tells a repeat only with the time.
        moments = np.arange(columns.size) if times is None else times
        counters = np.where(columns.matches(key, r"\d{1,9}"), moments, 0)
        rows = rows[np.lexsort((moments[rows], counters[rows], inputs[rows], ids[rows]))]
        differs = [np.diff(each[rows]) != 0 for each in (ids, inputs, counters)]
        differs.append(np.diff(moments[rows]) > (np.inf if times is None else LONGEST_RESPONSE))
        firsts = np.flatnonzero(np.append(True, np.any(differs, axis=0)))
        outputs[rows[firsts]] = np.fmax.reduceat(outputs[rows], firsts)
        repeats = np.zeros(columns.size, np.bool_)
        repeats[np.delete(rows, firsts)] = True
        self.drop(repeats, REPEAT)


def _statuses(columns: Columns) -> Iterator[str]:
    """The fields with a known name, and any other that holds only HTTP codes."""
    known = columns.find(fields.STATUSES)
    yield from known
    for key in columns.names:
        if key not in known and MAY_BE_A_STATUS.fullmatch(key):
            is_http = columns.matches(key, r"[1-5]\d\d") | ~columns.has(key)
            if is_http.all() and columns.matches(key, "200").any():
                yield key


class OnlyFilter:
    """`--only`. Several values of one field are alternatives."""

    def __init__(self, options: PromptOptions) -> None:
        self._wanted: dict[str, tuple[str, list[str]]] = {}
        for name, _, value in (each.partition("=") for each in options.only):
            self._wanted.setdefault(key_of(name), (name, []))[1].append(value)
        self._seen: dict[str, dict[str, None]] = {}
        self._names: dict[str, None] = {}
        self.left_out = LeftOut()

    def chosen(self, rows: Rows) -> Rows:
        which = np.ones(len(rows), np.bool_)
        self._names = self._names or dict.fromkeys(rows.fields)
        for key, (_, values) in self._wanted.items():
            if key not in rows.names:
                which[:] = False
                continue
            cells = as_array(rows.values(key))
            if len(self._seen.setdefault(key, {})) < 100:
                self._seen[key] |= dict.fromkeys(as_words(cells).drop_null().unique().to_pylist())
            found, wanted = as_values(cells).fill_null(""), as_values(as_array(values))
            if ANY_VALUE in wanted.to_pylist():
                which &= ~as_bools(pc.is_in(found, pa.array(PLACEHOLDERS)))
            else:
                which &= as_bools(pc.is_in(found, wanted))
        if not which.all():
            first = rows.where(int(which.argmin()))
            self.left_out.add(NOT_CHOSEN, int(np.count_nonzero(~which)), [first])
        return rows.take(which)

    def found_nothing(self, path: Path) -> KVFillError:
        if not self.left_out.counts:
            return KVFillError(f"{path} holds no prompt")
        for key, (name, _) in self._wanted.items():
            if key not in self._seen:
                return no_such_field(path, name, self._names)
        has = [f"`{name}` is {listed(self._seen[key])}" for key, (name, _) in self._wanted.items()]
        return KVFillError(f"no row of {path} is in --only: {'; '.join(has)}")


def command_for(path: Path, options: PromptOptions, **changes: str | list[str]) -> str:
    """The user's flags with these changes."""
    words = ["kvfill", "check", "--prompts", str(path)]
    given = options.model_dump(include=set(PromptOptions.model_fields), exclude_defaults=True)
    for name, value in (given | changes).items():
        flag = f"--{name.replace('_', '-')}"
        for each in value if isinstance(value, list | tuple) else [value]:
            words += [flag] if each is True else [flag, str(each)]
    return f"`{shlex.join(words)}`"
