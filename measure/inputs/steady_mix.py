"""From a data set or a trace to the mix that a server running it would hold."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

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
from kvfill.measure.inputs.trace import Tokenizer, read_trace, shared_share
from kvfill.measure.inputs.trace_table import decoding_requests
from kvfill.measure.progress import OnProgress, Progress
from kvfill.text import counted

LEAST_SHARED = 0.01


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


def read_requests(file: PromptFile, tokenize: Tokenizer, on_progress: OnProgress) -> Requests:
    def say(message: str) -> None:
        on_progress(Progress(message))

    prompts: list[Sequence[int]] = []
    trace = read_trace(file, say, tokenize, prompts).trace
    if trace.has_times or trace.time_fault:
        say("A steady batch has no arrival times. `kvfill size` replays them, with their bursts.")
    decodes = decoding_requests(trace, say)
    return Requests(
        name=trace.name,
        prompt_lens=trace.requests["prompt_len"][decodes],
        output_lens=trace.requests["output_len"][decodes] if trace.has_outputs else None,
        prompts=list(itertools.compress(prompts, decodes)),
        shared=shared_share(trace) if file.is_trace else 0.0,
    )
