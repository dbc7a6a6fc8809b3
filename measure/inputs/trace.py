"""The one way from a file to a trace: its rows, their columns, and the table of requests."""

import itertools
import math
import random
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.inputs import fields
from kvfill.measure.inputs.columns import IS_CHAT, TEXT_BLOCKS, TEXT_LENGTH, Columns
from kvfill.measure.inputs.contents import Prompt
from kvfill.measure.inputs.fields import listed, matching
from kvfill.measure.inputs.files import PromptFile, has_counts
from kvfill.measure.inputs.mapping import MappedFile, TooFewRequests, mapped
from kvfill.measure.inputs.nested import Placed
from kvfill.measure.inputs.rows import Rows
from kvfill.measure.inputs.sharing import sharing_of
from kvfill.measure.inputs.source import MAX_ROWS, too_many_rows
from kvfill.measure.inputs.trace_table import UNKNOWN, Trace, arrival_times, decoding_requests
from kvfill.measure.inputs.turns import TEXT_BLOCK_TOKENS

# Of a data set, only this many are kept and tokenized. A trace is used whole.
SAMPLE_SIZE = 2048
REDACTED_CHARS = 300
SHARING_REQUESTS, SHARING_IDS = 50_000, 2_000_000
Tokenizer: TypeAlias = Callable[[Sequence[Prompt]], Iterable[list[int]]]
Say: TypeAlias = Callable[[str], object]


def read_trace(
    file: PromptFile,
    say: Say,
    tokenize: Tokenizer | None = None,
    sample: list[Sequence[int]] | None = None,
) -> MappedFile:
    """Text has a length of 0 without `tokenize`.

    With `sample`, text is sampled whatever its times and sessions, and its tokens are kept there.
    """
    total = None
    if file.is_trace:
        found = _mapped_counts(file)
    else:
        batches = _text_only(file)
        ahead = list(itertools.islice(batches, 1))
        if not ahead:
            raise KVFillError(f"no prompt of {file.path} is between --since and --until")
        batches = itertools.chain(ahead, batches)
        if tokenize and (sample is not None or not _has_times_or_sessions(ahead[0], file)):
            drawn, total = _sample_of(batches)
            batches = iter([drawn])
        columns = Columns(file.options)
        for rows in batches:
            columns.add(_with_lengths(rows, file, tokenize, sample))
        # The period was chosen before any text was tokenized, so only its start is still of use.
        since = file.options.since if file.warm_up else None
        options = file.options.model_copy(update={"since": since, "until": None})
        found = mapped(columns, options, file.path, file.text_field, None, sample is None, math.inf)
    found.left_out.extend(file.left_out)
    say(file.summary(total or len(found.trace), found.fields_used))
    if found.left_out.counts:
        say(f"Left out {found.left_out.in_words(file.path)}.")
    if total and total > len(found.trace):
        say(f"A random sample of {len(found.trace)} stands for them.")
    for notice in found.notices:
        say(notice)
    return found


def read_requests_of(
    file: PromptFile,
    tokenize: Tokenizer | None,
    say: Say,
    rate: float | None = None,
    output_len: int | None = None,
    times_first_tokens: bool = False,
) -> Trace:
    """With all that sizing needs, or an error that says what is missing. Text needs `tokenize`.

    A file needs no times if there is a `rate`, and no output lengths if there is an `output_len`.
    """
    trace = read_trace(file, say, tokenize).trace
    if trace.time_fault:
        raise KVFillError(f"the times of {trace.name} cannot be used: {trace.time_fault}")
    if not (trace.has_times or rate):
        raise KVFillError(
            f"{trace.name} has no arrival times: name their field with --time-field, or give the "
            "requests a second with --rate"
        )
    outputs, times = trace.requests["output_len"], trace.requests["time"]
    if output_len:
        outputs[outputs == UNKNOWN] = output_len
    elif not trace.has_outputs:
        raise KVFillError(
            f"{trace.name} has no output lengths: name their field with --output-field, or give "
            "one for all with --output-len"
        )
    if early := int(np.count_nonzero(times < 0)):
        say(f"Of those, {early:,} came shortly before --since, and only warm the pool up.")
    least, which = (1, "first") if times_first_tokens else (2, "second")
    if not (decoding_requests(trace, say) & (outputs >= least) & ~(times < 0)).any():
        raise KVFillError(f"no request of {trace.name} has a {which} output token to time")
    if len(trace) > 1 and not rate and not (trace.opens_a_session & (times != 0)).any():
        say("All of its sessions begin at the same moment. --rate would spread them out.")
    return trace


def shared_share(trace: Trace) -> float:
    """Of the prompts' tokens, those that repeat an earlier one's start, at the trace's start."""
    work = np.cumsum(trace.requests["num_ids"][:SHARING_REQUESTS])
    start = trace.take(slice(int(np.searchsorted(work, SHARING_IDS)) + 1))
    start = start.take(np.argsort(arrival_times(start.requests, 0.0), kind="stable"))
    return float(sharing_of(start).tokens.sum() / max(1, start.requests["prompt_len"].sum()))


def _mapped_counts(file: PromptFile) -> MappedFile:
    """Some rows may be no requests, so twice as many are read until there are enough."""
    columns, wanted = Columns(file.options), file.count
    for rows in file.rows():
        while wanted and columns.size + len(rows) >= wanted:
            is_wanted = np.arange(len(rows)) < wanted - columns.size
            columns.add(rows.take(is_wanted))
            rows, wanted = rows.take(~is_wanted), 2 * wanted
            with suppress(TooFewRequests):
                found = mapped(columns, file.options, file.path, None, file.count)
                if len(found.trace) == file.count:
                    return found
        columns.add(rows)
        if columns.size > MAX_ROWS:
            raise too_many_rows(file.path)
    return mapped(columns, file.options, file.path, None, file.count, warm_up=file.warm_up)


def _text_only(file: PromptFile) -> Iterator[Rows]:
    """Its first prompts."""
    count = file.count
    for rows in filter(len, file.text_rows()):
        if not file.options.prompt_field and has_counts(rows, file.options):
            raise KVFillError(
                f"{file.path} begins with text alone, and has counts of tokens after "
                f"{rows.where(0)}; choose either with --prompt-field"
            )
        if count is not None and count <= len(rows):
            yield rows.take(np.arange(len(rows)) < count)
            return
        count = count and count - len(rows)
        yield rows


def _has_times_or_sessions(rows: Rows, file: PromptFile) -> bool:
    is_named = file.options.time_field or file.options.session_field
    return bool(is_named or matching(rows.names, f"{fields.TIMES} {fields.SESSIONS}"))


def _sample_of(batches: Iterable[Rows]) -> tuple[Rows, int]:
    """In one pass, each row as likely as any other. Also returns how many there were."""
    draw, total = random.Random(0), 0
    sample: list[Placed] = []
    for rows in batches:
        for record in rows.records():
            total += 1
            place = total - 1 if total <= SAMPLE_SIZE else draw.randrange(total)
            if place < SAMPLE_SIZE:
                sample[place : place + 1] = [record]
    return Rows.of("", sample, rows.are_cells), total


def _with_lengths(
    rows: Rows, file: PromptFile, tokenize: Tokenizer | None, kept: list[Sequence[int]] | None
) -> Rows:
    """Of a text, the table keeps its length, and what it shares with the start of another."""
    prompts = list(file.prompts_in(rows))
    texts = (each.text or str(each.chat) for each in prompts)
    redacted = sum(len(text) < REDACTED_CHARS and "redacted" in text.lower() for text in texts)
    if 2 * redacted > len(prompts) and not file.options.prompt_field:
        raise KVFillError(
            f"the prompts of {file.path} are redacted, so they do not show their lengths. Name the "
            f"field that counts their tokens with --prompt-field; it has {listed(rows.fields)}"
        )
    lengths, blocks = [], []
    for tokens in tokenize(prompts) if tokenize else (each.token_ids or [] for each in prompts):
        lengths.append(len(tokens))
        if tokenize:
            packed = array("i", tokens)
            starts = range(0, len(tokens) - TEXT_BLOCK_TOKENS + 1, TEXT_BLOCK_TOKENS)
            blocks.append([zlib.crc32(packed[at : at + TEXT_BLOCK_TOKENS]) for at in starts])
        if tokenize and kept is not None:
            kept.append(packed)
    more: dict[str, list[Any]] = {IS_CHAT: [each.chat is not None for each in prompts]}
    return rows.with_fields(
        more | {TEXT_LENGTH: lengths} | ({TEXT_BLOCKS: blocks} if blocks else {})
    )
