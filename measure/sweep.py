"""The measurements behind `kvfill bench`."""

import statistics
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvfill.core.recording.reader import Recording
from kvfill.measure.backends.in_process import Engine
from kvfill.measure.timing import Run, head_start, run_batch, tpot_ms


@dataclass(frozen=True)
class Point:
    context: int
    batch: int
    tpot_ms: float
    tokens_per_s: float
    tokens_per_s_per_user: float
    step_ms_median: float
    step_ms_p90: float
    step_ms_p99: float
    spread: float | None
    timed_steps: int
    admission_ms: float
    fill_ms: float
    prefilled_tokens: int
    preemptions: int
    fidelity: str | None


@dataclass(frozen=True)
class Skipped:
    context: int
    batch: int
    reason: str
    largest_batch: int


@dataclass(frozen=True)
class MaxBatch:
    context: int
    batch: int
    tpot_ms: float | None
    limited_by: str


@dataclass
class Results:
    points: list[Point] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    max_batch: list[MaxBatch] = field(default_factory=list)


@dataclass
class Sweep:
    engine: Engine
    results: Results
    output_len: int
    repeats: int
    recording: Recording | None
    real_prefill: bool
    announce: Callable[[str], None]

    def warm_up(self) -> None:
        """So that the first point's admission does not pay for the engine's first use."""
        run_batch(self.engine, self._prompts(2, 1, 0), 2)

    def measure(self, context: int, batch: int) -> Point | None:
        """The point, or None if it had to be skipped. Either way it joins the results."""
        for point in self.results.points:
            if (point.context, point.batch) == (context, batch):
                return point
        largest, limit = self._largest_batch(context)
        if batch > largest:
            self.results.skipped.append(Skipped(context, batch, f"it exceeds {limit}", largest))
            return None
        runs = []
        for repeat in range(self.repeats):
            self.announce(f"context {context}, batch {batch}, run {repeat + 1}/{self.repeats}")
            prompts = self._prompts(context, batch, repeat)
            extra = head_start(self.engine, prompts) if self.real_prefill else 0
            runs.append(run_batch(self.engine, prompts, self.output_len + extra))
            if not runs[-1].step_ms:
                why = "a request was preempted" if runs[-1].preemptions else "raise --output-len"
                reason = f"the whole batch never decoded together ({why})"
                self.results.skipped.append(Skipped(context, batch, reason, batch - 1))
                return None
        self.results.points.append(self._summarise(context, batch, runs))
        return self.results.points[-1]

    def find_max_batch(self, context: int, max_tpot_ms: float) -> None:
        largest, limit = self._largest_batch(context)
        under: dict[int, float] = {}

        def passes(batch: int) -> bool:
            nonlocal limit
            point = self.measure(context, batch)
            if point is None or point.preemptions:
                limit = "the KV cache" if point else self.results.skipped[-1].reason
            elif point.tpot_ms > max_tpot_ms:
                limit = "--max-tpot-ms"
            else:
                under[batch] = point.tpot_ms
            return batch in under

        best = largest_passing(passes, largest)
        self.results.max_batch.append(MaxBatch(context, best, under.get(best), limit))

    def _largest_batch(self, context: int) -> tuple[int, str]:
        length = context + self.output_len
        if length > self.engine.max_length:
            return 0, (
                f"the engine's maximum length of {self.engine.max_length} tokens, with its "
                f"{self.output_len} of output"
            )
        return self.engine.largest_batch(length - 1)  # The last token is never read back.

    def _prompts(self, context: int, batch: int, repeat: int) -> list[list[int]]:
        prompts = recorded_prompts(self.recording, context, batch) if self.recording else []
        model = self.engine.config.model_config
        seed = (model.seed or 0) % (1 << 64), context, batch, repeat
        return prompts + random_prompts(model.get_vocab_size(), context, batch - len(prompts), seed)

    def _summarise(self, context: int, batch: int, runs: Sequence[Run]) -> Point:
        steps = [step for run in runs for step in run.step_ms]
        median, p90, p99 = map(float, np.percentile(steps, [50, 90, 99]))
        tpot = tpot_ms(runs)
        medians = [run.median_step_ms for run in runs]
        workers = self.engine.config.parallel_config.world_size
        fill_seconds = statistics.median(run.counts.get("fill_seconds", 0) for run in runs)
        return Point(
            context=context,
            batch=batch,
            tpot_ms=tpot,
            tokens_per_s=batch * 1000 / tpot,
            tokens_per_s_per_user=1000 / tpot,
            step_ms_median=median,
            step_ms_p90=p90,
            step_ms_p99=p99,
            spread=(max(medians) - min(medians)) / median if len(runs) > 1 else None,
            timed_steps=len(steps),
            admission_ms=statistics.median(max(run.first_token_ms) for run in runs),
            fill_ms=fill_seconds * 1000 / workers,
            prefilled_tokens=max(run.prefilled_tokens for run in runs),
            preemptions=max(run.preemptions for run in runs),
            fidelity="+".join(sorted(set().union(*(run.fidelities for run in runs)))) or None,
        )


def largest_passing(passes: Callable[[int], bool], most: int) -> int:
    """Doubles and then bisects, so it never tries more than twice the answer. 0 if none passes."""
    good, bad = 0, most + 1
    while bad - good > 1:
        trial = min(max(1, 2 * good), most) if bad > most else (good + bad) // 2
        good, bad = (trial, bad) if passes(trial) else (good, trial)
    return good


def random_prompts(vocab: int, context: int, count: int, seed: Sequence[int]) -> list[list[int]]:
    generator = np.random.default_rng(seed)
    tokens = generator.integers(vocab, size=(count, context), dtype=np.int32)
    # Equal last tokens would send the first step of every request to the same experts.
    tokens[:, -1] = generator.choice(vocab, count, replace=count > vocab)
    return list(tokens.tolist())


def recorded_prompts(recording: Recording, context: int, most: int) -> list[list[int]]:
    """Distinct recorded prompts that replay exactly when they are cut to this length."""
    cuttable = not recording.manifest.has_state
    found: dict[bytes, None] = {}
    for prompt in recording.manifest.prompts:
        if len(found) < most and (
            prompt.tokens >= context if cuttable else prompt.tokens == context
        ):
            found[recording.tokens(prompt)[: context * 4]] = None
    return [array("i", tokens).tolist() for tokens in found]
