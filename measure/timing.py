"""Runs one batch, and times the steps in which all of it is decoding."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvfill.measure.backends.in_process import Engine

WARM_UP_STEPS = 4


@dataclass
class Run:
    token_ids: list[list[int]]
    speculative: bool
    first_token_ms: list[float] = field(default_factory=list)
    step_ms: list[float] = field(default_factory=list)
    tokens_per_step: float = 1.0  # for each request; above 1 with speculation
    prefilled_tokens: int = 0
    preemptions: int = 0
    fidelities: set[str] = field(default_factory=set)
    counts: dict[str, float] = field(default_factory=dict)

    @property
    def median_step_ms(self) -> float:
        return statistics.median(self.step_ms)

    @property
    def tpot_ms(self) -> float:
        return tpot_ms([self])


def tpot_ms(runs: Sequence[Run]) -> float:
    """The median step; with speculation, whose steps differ by design, all time over all tokens."""
    steps = [step for run in runs for step in run.step_ms]
    if not runs[0].speculative:
        return statistics.median(steps)
    return sum(steps) / sum(run.tokens_per_step * len(run.step_ms) for run in runs)


def run_batch(
    engine: Engine,
    prompts: Sequence[list[int]],
    output_len: int,
    on_steady: Callable[[bool], object] = bool,
) -> Run:
    """`on_steady` hears when the whole batch starts decoding, and when that ends."""
    run = Run([[] for _ in prompts], engine.speculative_tokens > 0)
    outputs_of = [0] * len(prompts)
    # A step ends once every request has advanced, even if a pipeline moved them in turns.
    marks: list[tuple[float, int, int]] = []  # time, tokens so far, outputs so far
    tokens = outputs = 0
    whole = True
    started = time.perf_counter()
    for step in engine.generate(prompts, output_len):
        now = time.perf_counter()
        for index, output in step:
            if not outputs_of[index]:
                run.first_token_ms.append((now - started) * 1000)
                run.prefilled_tokens += max(0, len(prompts[index]) - 1 - output.num_cached_tokens)
            outputs_of[index] += 1
            run.token_ids[index] += output.outputs[0].token_ids
            tokens += len(output.outputs[0].token_ids)
            if output.finished and (fidelity := output.kv_transfer_params["kvfill"]["fidelity"]):
                run.fidelities.add(fidelity)
        outputs += len(step)
        if whole and min(outputs_of) > len(marks) and not engine.preemptions:
            marks.append((now, tokens, outputs))
            if len(marks) == 1:
                on_steady(True)
        if whole and (engine.preemptions or any(output.finished for _, output in step)):
            whole = False
            on_steady(False)
    run.preemptions, run.counts = engine.preemptions, dict(engine.counts)

    timed = marks[min(WARM_UP_STEPS, len(marks) // 4) :]
    if len(timed) > 2:
        timed.pop()  # With async scheduling the last step only drains the queue.
    run.step_ms = [(b[0] - a[0]) * 1000 for a, b in itertools.pairwise(timed)]
    if run.step_ms:
        run.tokens_per_step = (timed[-1][1] - timed[0][1]) / (timed[-1][2] - timed[0][2])
    return run


def head_start(engine: Engine, prompts: Sequence[list[int]]) -> int:
    """Tokens that the first request may generate while the last still waits for its prefill."""
    per_step = 1 + engine.speculative_tokens
    budget = engine.config.scheduler_config.max_num_batched_tokens
    total = sum(map(len, prompts))
    if len(prompts) == 1 or total <= budget:
        return 0
    return int(-(-total // max(1, budget - len(prompts) * per_step)) * per_step)
