"""Maps a file's columns to the one table of requests, by its shape and the user's flags."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.inputs import fields, selection
from kvfill.measure.inputs.columns import NO_LABEL, TEXT_LENGTH, Columns
from kvfill.measure.inputs.counts import CountReader, require_single_requests
from kvfill.measure.inputs.log_arrivals import LogArrivals
from kvfill.measure.inputs.selection import LeftOut, Selection, command_for
from kvfill.measure.inputs.shapes import input_keys, shape_of
from kvfill.measure.inputs.trace_table import REQUEST, UNKNOWN, Ints, Trace
from kvfill.measure.inputs.turns import TurnReader
from kvfill.measure.prompt_options import PromptOptions

MAX_MODELS_NAMED = 5


class TooFewRequests(KVFillError):
    """More of the file may yet have enough."""


@dataclass
class MappedFile:
    trace: Trace
    left_out: LeftOut
    fields_used: str
    notices: list[str]
    models: dict[str, int]
    period: str | None  # in the log's own dates


def mapped(
    columns: Columns,
    options: PromptOptions,
    path: Path,
    text_field: str | None,
    most: int | None,
    is_whole: bool = True,
    warm_up: float = 0.0,
) -> MappedFile:
    """Of the first `most` requests, or of all. `text_field` is where a file's prompts were.

    Of a sample, which is not whole, each row stays as it is, for its neighbours are missing.
    Those of the `warm_up` seconds before --since get times below zero.
    """
    shape, chosen = shape_of(columns.names), Selection(columns)
    is_text = TEXT_LENGTH in columns.names
    if not is_text:  # In a data set, `status` and `id` say something else.
        chosen.drop_failures_and_events(shape)
        require_single_requests(columns, shape, chosen.kept, options, path)
    counts = CountReader(columns, shape, chosen.kept, options, path)
    inputs, outputs = counts.read()
    if not is_text:
        chosen.drop(np.isnan(inputs) | ((inputs == 0) & ~(outputs > 0)), selection.NO_COUNT)
    arrivals = LogArrivals(columns, shape, chosen, (inputs, outputs), options, path)
    if not is_text:
        chosen.drop_repeats(shape, inputs, outputs, arrivals.logged)
    is_trusted = shape.input or options.only
    if 0 < 2 * np.count_nonzero(chosen.kept) < columns.size and not is_trusted:
        raise _mostly_left_out(columns, chosen.left_out, options, path)
    turns = TurnReader(columns, shape, chosen.kept, options, path)
    if is_whole:
        turns.read_waits(arrivals, inputs, outputs)
        arrivals.choose_period(warm_up)
        turns.drop_orphans(chosen)
        arrivals.mend_clock((inputs, outputs), turns.labels, turns.follows)
    elif turns.labels is not None and columns.find("delay~ message_mode"):
        turns.notices.append("Each turn counts by itself here. `kvfill size` adds them up.")
    rows = turns.in_order(np.flatnonzero(chosen.kept)[:most].astype(np.int32))
    if not len(rows):
        period = f". It runs {arrivals.period}" if arrivals.period else ""
        left_out = chosen.left_out.in_words(path)
        raise TooFewRequests(f"{path} holds no request: kvfill left out {left_out}{period}")
    # Narrowed first, since this is where a large log takes the most memory.
    lengths = [
        np.nan_to_num(each[rows], nan=UNKNOWN).astype(np.int32) for each in (inputs, outputs)
    ]
    del inputs, outputs
    requests = np.zeros(len(rows), REQUEST)
    requests["output_len"], requests["prompt_len"] = lengths.pop(), lengths.pop()
    began_at = arrivals.fill(requests, rows)
    turns.fill(requests, rows, arrivals)
    trace = Trace(
        name=path.name or str(path),
        requests=requests,
        block_ids=turns.block_ids,
        block_size=turns.block_size(requests),
        has_outputs=bool((requests["output_len"] != UNKNOWN).any()),
        time_fault=arrivals.fault,
        began_at=began_at,
    )
    models = _models(columns, rows)
    given = [f"`{text_field}`"] if text_field else [] if is_text else [*counts.input_sums]
    return MappedFile(
        trace=trace,
        left_out=chosen.left_out,
        fields_used=_fields_used(given, [*counts.output_sums], arrivals, turns),
        notices=[
            *counts.notices,
            *arrivals.notices,
            *turns.notices,
            *_models_in_words(columns, models),
        ],
        models=models,
        period=arrivals.period,
    )


def chosen_by_period(
    columns: Columns, options: PromptOptions, path: Path, warm_up: float
) -> Selection:
    """For prompts, which are read one batch at a time."""
    chosen, unknown = Selection(columns), np.full(columns.size, np.nan)
    shape = shape_of(columns.names)
    LogArrivals(columns, shape, chosen, (unknown, unknown), options, path).choose_period(warm_up)
    return chosen


def _mostly_left_out(
    columns: Columns, left_out: LeftOut, options: PromptOptions, path: Path
) -> KVFillError:
    keys = input_keys(columns.names)
    name = fields.terms_of(options.prompt_field or columns.names[keys[0]])[0]
    return TooFewRequests(
        f"most rows of {path} seem to be no requests, so it may be misread. Of {columns.size}, "
        f"kvfill would leave out {left_out.in_words(path)}. Only if that is right, run "
        + command_for(path, options, only=[f"{name}=*"])
    )


def _fields_used(
    inputs: list[str], outputs: list[str], arrivals: LogArrivals, turns: TurnReader
) -> str:
    if not inputs:
        return ""
    found = {"output": " or ".join(outputs), "time": arrivals.words}
    parts = [f"Input is {' or '.join(inputs)}"]
    parts += [f"{role} is {words}" for role, words in found.items() if words]
    words = f"{'; '.join([*parts, *turns.words])}."
    missing = [role for role, words in found.items() if not words]
    if missing:
        flags = ", ".join(f"--{role}-field" for role in missing)
        words += f" No field was found for {' or '.join(missing)} ({flags})."
    if arrivals.fault:
        words += f" The times cannot be used: {arrivals.fault}."
    return words


def _models(columns: Columns, rows: Ints) -> dict[str, int]:
    """The requests of each, the most first."""
    key = columns.first(fields.MODELS)
    if not key:
        return {}
    [labels], names = columns.labels(key)
    counts = np.bincount(labels[rows][labels[rows] != NO_LABEL], minlength=len(names))
    found = sorted(zip(-counts, names.to_pylist(), strict=True))
    return {name: int(-count) for count, name in found if count}


def _models_in_words(columns: Columns, models: dict[str, int]) -> list[str]:
    key = columns.first(fields.MODELS) if len(models) > 1 else None
    if not key:
        return []
    some = [f"{name[:80]!r} has {count}" for name, count in [*models.items()][:MAX_MODELS_NAMED]]
    only = shlex.quote(f"{columns.names[key]}={next(iter(models))}")
    return [
        f"It mixes the requests of {len(models)} models: {', '.join(some)}. "
        f"To keep one, give --only {only}"
    ]
