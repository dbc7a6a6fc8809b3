"""From a data set or a trace to the mix that a server running it would hold."""

import itertools
import random
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.errors import KVFillError
from kvfill.measure.inputs.caveats import InputKind
from kvfill.measure.inputs.files import PromptFile
from kvfill.measure.inputs.lengths import (
    MEAN_TOLERANCE,
    FittedPrompts,
    Mix,
    RealPrompts,
    TrafficMix,
    decode_steps,
)
from kvfill.measure.inputs.records import Entry
from kvfill.measure.inputs.sharing import sharing_of
from kvfill.measure.inputs.trace_table import UNKNOWN, Trace, decoding_requests, read_trace
from kvfill.measure.progress import OnProgress, Progress
from kvfill.text import counted

# Of a data set, only this many are kept and tokenized. A trace is used whole.
SAMPLE_SIZE = 2048
LEAST_SHARED = 0.01
SHARING_REQUESTS, SHARING_IDS = 50_000, 2_000_000
Tokenizer: TypeAlias = Callable[[Sequence[Entry]], Iterable[list[int]]]


class Description(NamedTuple):
    prompts: int
    mean_input_tokens: float | None = None  # of a request's whole context, cached parts included
    mean_output_tokens: float | None = None
    requests_per_s: float | None = None


@dataclass(frozen=True)
class Requests:
    name: str
    prompt_lens: NDArray[np.int64]
    output_lens: NDArray[np.int64] | None
    prompts: Sequence[Sequence[int]] | None
    shared: float = 0.0  # the share of the prompts' tokens that repeat an earlier one's start

    def mix(self, longest: int, kv_is_real: bool, has_tail: bool) -> Mix:
        """`longest` is the longest context that can be measured."""
        fits = self.prompt_lens <= longest
        if not fits.any():
            raise KVFillError(
                f"every prompt of {self.name} is longer than {longest} tokens, the most that "
                "--max-model-len leaves room for"
            )
        steps = np.ones_like(self.prompt_lens) if self.output_lens is None else self.output_lens
        contexts = decode_steps(self.prompt_lens[fits], steps[fits], longest)
        caveats = []
        if self.shared >= LEAST_SHARED:
            caveats.append(InputKind.SHARING_LEFT_OUT(file=self.name, share=self.shared))
        if lost := 1 - contexts.weights.sum() / steps.sum():
            count = np.count_nonzero(self.prompt_lens + steps - 1 > longest)
            requests = counted(int(count), "request")
            caveats.append(
                InputKind.TRAFFIC_LEFT_OUT(
                    share=lost, file=self.name, requests=requests, longest=longest
                )
            )
        # A real prompt cannot be made to have grown, which is worth it only for its own KV.
        if not self.prompts or (self.output_lens is not None and not (kv_is_real or has_tail)):
            return TrafficMix(self.name, contexts, caveats)
        prompts = list(itertools.compress(self.prompts, fits))
        if has_tail:
            return FittedPrompts(
                self.name, contexts, RealPrompts(self.name, prompts, steps[fits].tolist()), caveats
            )
        mean = np.average(self.prompt_lens[fits], weights=steps[fits])
        if contexts.mean > mean * (1 + MEAN_TOLERANCE):
            caveats.append(
                InputKind.PROMPTS_NOT_GROWN(file=self.name, sent=mean, grown=contexts.mean)
            )
        return RealPrompts(self.name, prompts, steps[fits].tolist(), caveats)


def read_requests(
    file: PromptFile, count: int | None, tokenize: Tokenizer, on_progress: OnProgress
) -> Requests:
    """Of the first `count`, or of all."""

    def say(message: str) -> None:
        on_progress(Progress(message))

    entries = itertools.islice(file.entries, count)
    prompts: list[Sequence[int]] | None = None
    if file.is_trace:
        trace = read_trace(file, entries, say)
        say(file.summary(len(trace)))
    else:
        sample, total = sample_of(entries)
        say(file.summary(total))
        if total > len(sample):
            say(f"A random sample of {len(sample)} stands for them.")
        if any(entry.is_addition for entry in sample):
            say("Each turn of a session counts by itself here. `kvfill size` adds them up.")
        prompts = [array("i", tokens) for tokens in tokenize(sample)]
        lengths = [
            Entry(entry.where, prompt_len=len(prompt), output_len=entry.output_len)
            for entry, prompt in zip(sample, prompts, strict=True)
        ]
        trace = read_trace(file, lengths, say)
    if file.clock.field:
        say("A steady batch has no arrival times. `kvfill size` replays them, with their bursts.")
    decodes = decoding_requests(trace, say)
    return Requests(
        name=trace.name,
        prompt_lens=trace.requests["prompt_len"][decodes],
        output_lens=trace.requests["output_len"][decodes] if trace.has_outputs else None,
        prompts=prompts and list(itertools.compress(prompts, decodes)),
        shared=_shared_share(trace),
    )


def describe_file(file: PromptFile) -> tuple[Description, list[str]]:
    """What can be known of it without a tokenizer, as figures and as sentences."""
    if file.is_corpus:
        count = file.count()
        return Description(count), [file.summary(count)]
    has_text = False

    def with_lengths(entry: Entry) -> Entry:
        nonlocal has_text
        if entry.prompt_len is None:
            has_text, entry.prompt_len = True, 0
        return entry

    lines: list[str] = []
    trace = read_trace(file, map(with_lengths, file.entries), lines.append)
    outputs = trace.requests["output_len"][trace.requests["output_len"] != UNKNOWN]
    found = Description(
        prompts=len(trace),
        mean_input_tokens=None if has_text else float(trace.requests["prompt_len"].mean()),
        mean_output_tokens=float(outputs.mean()) if len(outputs) else None,
        requests_per_s=trace.requests_per_s(),
    )
    means = zip(found[1:3], ("input", "output"), strict=True)
    if known := [f"{mean:,.0f} tokens of {what}" for mean, what in means if mean is not None]:
        lines.append(f"A request has a mean of {' and '.join(known)}.")
    if found.requests_per_s:
        waits = not np.isnan(trace.requests["delay"]).all()
        unless = ", if turns take no time to decode" if waits else ""
        lines.append(f"They arrive at a mean of {found.requests_per_s:.3g} a second{unless}.")
    elif trace.time_fault and not file.clock.question:
        lines.append(f"The times cannot be used: {trace.time_fault}.")
    return found, [file.summary(len(trace)), *lines]


def _shared_share(trace: Trace) -> float:
    """The start of a long trace stands for all of it."""
    work = np.cumsum(trace.requests["num_ids"][:SHARING_REQUESTS])
    start = trace.take(slice(int(np.searchsorted(work, SHARING_IDS)) + 1))
    return float(sharing_of(start).tokens.sum() / max(1, start.requests["prompt_len"].sum()))


def sample_of(entries: Iterable[Entry]) -> tuple[list[Entry], int]:
    """In one pass, each entry as likely as any other. Also returns how many there were."""
    draw = random.Random(0)
    sample: list[Entry] = []
    total = 0
    for total, entry in enumerate(entries, 1):
        if entry.is_length_only:
            raise KVFillError(f"{entry.where}: it holds only a length, and the first a prompt")
        if total <= SAMPLE_SIZE:
            sample.append(entry)
        elif (place := draw.randrange(total)) < SAMPLE_SIZE:
            sample[place] = entry
    return sample, total
