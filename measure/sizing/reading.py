"""A file's requests, when they arrive, and the window that is sized for."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.inputs import arrivals
from kvfill.measure.inputs.files import PromptFile
from kvfill.measure.inputs.records import Blocks, Entry
from kvfill.measure.inputs.trace import Tokenizer, sample_of
from kvfill.measure.inputs.trace_table import (
    UNKNOWN,
    Trace,
    decoding_requests,
    read_trace,
)
from kvfill.measure.sizing.config import SizeConfig

TOKENIZED_AT_ONCE = 4096
TEXT_BLOCK_TOKENS = 16
# Of the requests that end before the window, at most the last so many shape its start.
MAX_HISTORY = 50_000
# A turn that waits for another may come so many times sooner than at the target's pace.
MAX_SPEED_UP = 20
# A peak outside the window that is so much higher than any within it gets a warning.
HIGHER_PEAK = 1.25
MANY_TICKS, COARSE_SECONDS = 10, 0.5
PLOTTED_POINTS = 240


class Window(NamedTuple):
    trace: Trace  # all that can bear on it, in the order of arrival
    start: float
    seconds: float
    whole_from: float  # From this time on, `trace` lacks no request that is in flight.


def read_requests_of(
    file: PromptFile, config: SizeConfig, tokenize: Tokenizer | None, say: Callable[[str], object]
) -> Trace:
    """With all that sizing needs, or an error that says what is missing. Text needs `tokenize`."""
    entries: Iterable[Entry] = itertools.islice(file.entries, config.count)
    first = next(iter(entries))
    entries, total = itertools.chain([first], entries), None
    if file.clock.question:
        raise KVFillError(f"the times of {file.path.name} cannot be used: {file.clock.question}")
    if tokenize:
        if first.time is None and first.session is None:
            entries, total = sample_of(entries)
        entries = _as_lengths(entries, tokenize)
    notices: list[str] = []
    trace = read_trace(file, entries, notices.append)
    for line in [file.summary(total or len(trace)), *notices]:
        say(line)
    if total and total > len(trace):
        say(f"A random sample of {len(trace)} stands for them.")
    if trace.time_fault:
        raise KVFillError(f"the times of {trace.name} cannot be used: {trace.time_fault}")
    if not (trace.has_times or config.rate):
        raise KVFillError(
            f"{trace.name} has no arrival times: name their field with --time-field, or give the "
            "requests a second with --rate"
        )
    outputs = trace.requests["output_len"]
    if config.output_len:
        outputs[outputs == UNKNOWN] = config.output_len
    elif not trace.has_outputs:
        raise KVFillError(
            f"{trace.name} has no output lengths: name their field with --output-field, or give "
            "one for all with --output-len"
        )
    if not (outputs[decoding_requests(trace, say)] > 1).any():
        raise KVFillError(f"no request of {trace.name} has a second output token to time")
    if arrivals.sessions_begin_together(trace.requests) and len(trace) > 1 and not config.rate:
        say("All of its sessions begin at the same moment. --rate would spread them out.")
    return trace


def _as_lengths(entries: Iterable[Entry], tokenize: Tokenizer) -> Iterator[Entry]:
    """Of a text, only its length is kept, and what it shares with the start of another."""
    entries = iter(entries)
    while some := list(itertools.islice(entries, TOKENIZED_AT_ONCE)):
        if odd := next((entry for entry in some if entry.is_length_only), None):
            raise KVFillError(f"{odd.where}: it holds only a length, and the first a prompt")
        for entry, tokens in zip(some, tokenize(some), strict=True):
            whole = np.array(tokens[: len(tokens) - len(tokens) % TEXT_BLOCK_TOKENS], np.int32)
            ids = [zlib.crc32(block.tobytes()) for block in whole.reshape(-1, TEXT_BLOCK_TOKENS)]
            blocks = None if entry.is_addition else Blocks(ids, TEXT_BLOCK_TOKENS, False)
            yield replace(entry, prompt_len=len(tokens), blocks=blocks)
