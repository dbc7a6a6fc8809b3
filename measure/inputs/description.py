"""What `kvfill check --prompts` can tell of a file without a tokenizer."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kvfill.measure.inputs.files import PromptFile
from kvfill.measure.inputs.trace import read_trace, shared_share
from kvfill.measure.inputs.trace_table import UNKNOWN
from kvfill.text import counted


class FileDescription(NamedTuple):
    prompts: int
    mean_input_tokens: float | None = None  # of a request's whole context, cached parts included
    mean_output_tokens: float | None = None
    requests_per_s: float | None = None
    sessions: int | None = None  # A request that has none is a session by itself.
    rows_left_out: int = 0
    left_out: Mapping[str, int] = {}  # by the reason
    models: Mapping[str, int] = {}  # the requests of each
    began_at: str | None = None


def describe_file(file: PromptFile) -> tuple[FileDescription, list[str]]:
    """As figures and as sentences."""
    if file.is_corpus:
        count = sum(1 for _ in file.texts())
        return FileDescription(count, sessions=count), [file.summary(count)]
    lines: list[str] = []
    read = read_trace(file, lines.append)
    trace, requests = read.trace, read.trace.requests
    outputs, is_known = requests["output_len"], requests["output_len"] != UNKNOWN
    found = FileDescription(
        prompts=len(trace),
        mean_input_tokens=None if file.needs_tokenizer else float(requests["prompt_len"].mean()),
        mean_output_tokens=float(outputs.mean(where=is_known)) if trace.has_outputs else None,
        requests_per_s=trace.requests_per_s(),
        sessions=int(np.count_nonzero(trace.opens_a_session)),
        rows_left_out=sum(read.left_out.counts.values()),
        left_out=read.left_out.counts,
        models=read.models,
        began_at=trace.began_at.isoformat() if trace.began_at else None,
    )
    means = zip(found[1:3], ("input", "output"), strict=True)
    known = [f"{mean:,.0f} tokens of {what}" for mean, what in means if mean is not None]
    if known:
        lines.append(f"A request has a mean of {' and '.join(known)}.")
    if found.sessions and (requests["continues"].any() or found.sessions < len(trace)):
        lines.append(f"It has {counted(found.sessions, 'session')}.")
    shared = 0 if file.needs_tokenizer else shared_share(trace)
    if shared:
        lines.append(f"{shared:.0%} of the prompts' tokens repeat the start of an earlier one.")
    if found.requests_per_s:
        waits = not np.isnan(requests["delay"]).all()
        unless = ", if turns take no time to decode" if waits else ""
        period = f" Its sessions begin {read.period}." if waits else ""
        during = "" if waits else f", {read.period}"
        rate = f"{found.requests_per_s:.3g} a second"
        lines.append(f"They arrive at a mean of {rate}{unless}{during}.{period}")
    return found, lines
