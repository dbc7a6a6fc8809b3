"""A few short, steady batches, which show a replica's pace before the first trial."""

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.backend import (
    SEARCHED_BATCH,
    Backend,
    BatchRefused,
    NeverTogether,
    largest_passing,
)
from kvfill.measure.inputs.lengths import Mix, OneLength, TrafficMix, decode_steps
from kvfill.measure.inputs.workload import Workload, longest_context
from kvfill.measure.results.timer import first_token_ms, time_run
from kvfill.measure.sizing.load import STEP_TOKENS
from kvfill.measure.sizing.pace import PaceSample, Replica
from kvfill.measure.sizing.traffic import Traffic

OUTPUT_LEN = 24
GROWTH = 4
SHORT_CONTEXT = 32


def calibrate(backend: Backend, workload: Workload, traffic: Traffic) -> Replica:
    """With the window's own contexts, up to the target, a limit, or all of its requests at once."""
    requests = traffic.window.trace.requests
    longest = max(2, longest_context(backend.info, workload.output_len))
    prompts = requests["prompt_len"].clip(max=longest)
    mix = TrafficMix("", decode_steps(prompts, requests["output_len"], longest))

    def fits(batch: int) -> bool:
        return not backend.exceeded_limit(workload.shape_of(mix, batch))

    replica, samples = Replica(), []
    wanted = min(max(GROWTH, traffic.summary.peak_requests), SEARCHED_BATCH)
    batch, most = 1, max(1, largest_passing(fits, wanted))
    short = OneLength(min(SHORT_CONTEXT, longest))
    at_once = largest_passing(
        lambda batch: not backend.exceeded_limit(workload.shape_of(short, batch)), SEARCHED_BATCH
    )
    replica.most_requests = max(1, at_once)
    # So that no timed step pays for the engine's first use.
    backend.run(workload.made_up_prompts([2], 0), 2)
    while True:
        try:
            sample = _run(backend, workload, mix, batch, replica)
        except BatchRefused as refusal:
            replica.most_requests = most = max(1, min(batch - 1, refusal.largest_batch))
            batch = most
            continue
        if sample is None:
            break
        samples.append(sample)
        if batch >= most or sample.pace > traffic.pace:
            break
        batch = min(batch * GROWTH, most)
    if not samples:
        raise KVFillError(f"the server cannot decode one request of {mix.context} tokens")
    # The same requests with next to no context tell the cost of a request from that of a token.
    if sample := _run(backend, workload, short, round(samples[-1].requests), Replica()):
        samples.append(sample)
    replica.learn(samples)
    return replica


def _run(
    backend: Backend, workload: Workload, mix: Mix, batch: int, replica: Replica
) -> PaceSample | None:
    """It also notes what the batch shows of the replica's cache, and of its admission."""
    try:
        run = backend.run(workload.prompts(mix, batch, 0), workload.output_len)
    except NeverTogether:
        return None
    if run.preemptions or (timing := time_run(run)) is None:
        return None
    tokens = sum(mix.lengths(batch))
    if run.cache_usage:
        replica.most_tokens = tokens / run.cache_usage
    admission_ms = max(0.0, float(np.max(first_token_ms(run.timeline))) - timing.step_ms_median)
    replica.admission = admission_ms / 1000 / (tokens + batch * STEP_TOKENS)
    grown = tokens + run.timeline.num_tokens.sum() / 2
    return PaceSample(batch, grown, timing.tpot_ms(backend.info.num_speculative_tokens > 0) / 1000)
