"""From a data set or a trace to the mix that a server running it would hold."""

import itertools
import random
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.errors import KVFillError
from kvfill.measure.caveats.fill import FillKind
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.prompts.files import PromptFile
from kvfill.measure.prompts.records import Entry
from kvfill.measure.workload.lengths import MEAN_TOLERANCE, Mix, RealPrompts, Traffic, decode_steps
from kvfill.text import counted

# Of a data set, only this many are kept and tokenized. A trace is used whole.
SAMPLE_SIZE = 2048
UNKNOWN = -1
Tokenizer: TypeAlias = Callable[[Sequence[Entry]], Iterable[list[int]]]


@dataclass(frozen=True)
class Requests:
    name: str
    prompt_lens: NDArray[np.int64]
    output_lens: NDArray[np.int64] | None
    prompts: Sequence[Sequence[int]] | None

    def mix(self, longest: int, kv_is_real: bool, stitches: bool) -> Mix:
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
        if lost := 1 - contexts.weights.sum() / steps.sum():
            count = np.count_nonzero(self.prompt_lens + steps - 1 > longest)
            requests = counted(int(count), "request")
            caveats.append(
                FillKind.TRAFFIC_LEFT_OUT(
                    share=lost, file=self.name, requests=requests, longest=longest
                )
            )
        # A real prompt cannot be made to have grown, which is worth it only for its own KV.
        if not self.prompts or stitches or (self.output_lens is not None and not kv_is_real):
            return Traffic(self.name, contexts, caveats)
        mean = np.average(self.prompt_lens[fits], weights=steps[fits])
        if contexts.mean > mean * (1 + MEAN_TOLERANCE):
            caveats.append(
                FillKind.PROMPTS_NOT_GROWN(file=self.name, sent=mean, grown=contexts.mean)
            )
        prompts = list(itertools.compress(self.prompts, fits))
        return RealPrompts(self.name, prompts, steps[fits].tolist(), caveats)


def read_requests(
    file: PromptFile, count: int | None, tokenize: Tokenizer, on_progress: OnProgress
) -> Requests:
    """Of the first `count`, or of all."""

    def say(message: str) -> None:
        on_progress(Progress(message))

    entries = itertools.islice(file.entries, count)
    prompts: list[Sequence[int]] | None = None
    prompt_lens, output_lens = array("q"), array("q")
    if file.is_trace:
        for entry in entries:
            if entry.prompt_len is None:
                raise KVFillError(f"{entry.where}: it holds text, and the first only a length")
            prompt_lens.append(entry.prompt_len)
            output_lens.append(UNKNOWN if entry.output_len is None else entry.output_len)
        say(file.summary(len(prompt_lens)))
    else:
        sample, total = _sample(entries)
        say(file.summary(total))
        if total > len(sample):
            say(f"A random sample of {len(sample)} stands for them.")
        prompts = [array("i", tokens) for tokens in tokenize(sample)]
        prompt_lens.extend(map(len, prompts))
        output_lens.extend(UNKNOWN if e.output_len is None else e.output_len for e in sample)

    inputs, outputs = np.array(prompt_lens), np.array(output_lens)
    decodes = (inputs >= 2) & (outputs != 0)
    if not decodes.any():
        raise KVFillError(f"{file.path} holds no request with a prompt of 2 tokens and an output")
    if idle := int(np.count_nonzero(~decodes)):
        say(f"Left out {counted(idle, 'request')} with no output, or a prompt under two tokens.")
    inputs, outputs = inputs[decodes], outputs[decodes]
    is_known = outputs != UNKNOWN
    if is_known.any() and not is_known.all():
        outputs[~is_known] = mean = round(outputs[is_known].mean())
        say(f"Those with no output length count with the others' mean, {mean}.")
    return Requests(
        name=file.path.name or str(file.path),
        prompt_lens=inputs,
        output_lens=outputs if is_known.any() else None,
        prompts=prompts and list(itertools.compress(prompts, decodes)),
    )


def _sample(entries: Iterable[Entry]) -> tuple[list[Entry], int]:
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
