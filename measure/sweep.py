"""Measures points, and searches for the largest batch under a target."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvfill.measure import caveats
from kvfill.measure.backend import Backend, Run
from kvfill.measure.config import MAX_PRECISE_REPEATS, MIN_PRECISE_REPEATS, BenchConfig
from kvfill.measure.intervals import relative_margin
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results import BenchProvenance, BenchResult, MaxBatch, Point, Skipped
from kvfill.measure.timing import Timing, first_token_ms, pooled, time_run
from kvfill.measure.workload import Workload

# No engine takes more requests than this.
MAX_BATCH = 1 << 30


class Room(NamedTuple):
    """How many requests of one length can decode together, and what stops one more."""

    largest_batch: int
    limit: str


class Sweep:
    def __init__(
        self,
        backend: Backend,
        workload: Workload,
        config: BenchConfig,
        provenance: BenchProvenance,
        on_progress: OnProgress,
    ) -> None:
        self._backend = backend
        self._workload = workload
        self._config = config
        self._provenance = provenance
        self._on_progress = on_progress
        self._speculative = backend.info.num_speculative_tokens > 0
        self._noise_limit = (config.precision or caveats.NOISY_PERCENT) / 100
        # Each context to measure, and the one that was asked for.
        self._contexts = {self._with_room_for_output(asked): asked for asked in config.contexts}
        self._batches = list(dict.fromkeys(config.batches))
        self._points: dict[tuple[int, int], Point] = {}
        self._skipped: dict[tuple[int, int], Skipped] = {}
        self._max_batch: list[MaxBatch] = []
        self._done = 0
        self._total = len(self._contexts) * (len(self._batches) + bool(config.max_tpot_ms))

    def run(self) -> BenchResult:
        self._announce("Warming up")
        # So that the first point's admission does not pay for the engine's first use.
        self._backend.run(self._workload.prompts(2, 1, 0), 2)
        for context in self._contexts:
            for batch in self._batches:
                self._measure(context, batch)
                self._done += 1
        if target := self._config.max_tpot_ms:
            for context in self._contexts:
                self._max_batch.append(self._find_max_batch(context, target))
                self._done += 1
                self._announce(f"context {context}, searched", self._result(complete=False))
        result = self._result(complete=True)
        self._announce("Measured", result)
        return result

    def _with_room_for_output(self, context: int) -> int:
        max_model_len = self._backend.info.max_model_len
        longest = max_model_len - self._config.output_len
        return longest if 2 <= longest < context <= max_model_len else context

    def _measure(self, context: int, batch: int) -> Point | None:
        """The point, or None if it had to be skipped. Either way it joins the result."""
        key = context, batch
        if key not in self._points and key not in self._skipped:
            outcome = self._try_point(context, batch)
            if isinstance(outcome, Point):
                self._points[key] = outcome
            else:
                self._skipped[key] = outcome
            self._announce(f"context {context}, batch {batch}", self._result(complete=False))
        return self._points.get(key)

    def _try_point(self, context: int, batch: int) -> Point | Skipped:
        room = self._room(context)

        def skipped(reason: str) -> Skipped:
            largest = room.largest_batch
            return Skipped(context=context, batch=batch, reason=reason, largest_batch=largest)

        if batch > room.largest_batch:
            return skipped(f"it exceeds {room.limit}")
        output_len = self._workload.shape({context: batch}).output_len
        runs: list[Run] = []
        timings: list[Timing] = []
        while self._needs_another_repeat(timings):
            self._announce(f"context {context}, batch {batch}, run {len(runs) + 1}")
            run = self._backend.run(self._workload.prompts(context, batch, len(runs)), output_len)
            if (timing := time_run(run)) is None:
                why = "a request was preempted" if run.preemptions else "raise --output-len"
                return skipped(f"the whole batch never decoded together ({why})")
            runs.append(run)
            timings.append(timing)
        return self._summarise(context, batch, runs, timings)

    def _needs_another_repeat(self, timings: Sequence[Timing]) -> bool:
        if len(timings) < self._config.repeats:
            return True
        if self._config.precision is None or len(timings) >= MAX_PRECISE_REPEATS:
            return False
        return len(timings) < MIN_PRECISE_REPEATS or self._margin(timings) > self._noise_limit

    def _margin(self, timings: Sequence[Timing]) -> float:
        tpots = [timing.tpot_ms(self._speculative) for timing in timings]
        return relative_margin(pooled(timings).tpot_ms(self._speculative), tpots)

    def _find_max_batch(self, context: int, max_tpot_ms: float) -> MaxBatch:
        room = self._room(context)

        def failure(batch: int) -> str | None:
            point = self._measure(context, batch)
            if point is None:
                return self._skipped[context, batch].reason
            if point.preemptions:
                return "the KV cache"
            return "--max-tpot-ms" if point.tpot_ms > max_tpot_ms else None

        best = largest_passing(lambda batch: not failure(batch), room.largest_batch)
        # The search has tried one more than its answer, unless that does not fit.
        limit = failure(best + 1) if best < room.largest_batch else None
        tpot = self._points[context, best].tpot_ms if best else None
        return MaxBatch(context=context, batch=best, tpot_ms=tpot, limited_by=limit or room.limit)

    def _room(self, context: int) -> Room:
        info, output_len = self._backend.info, self._config.output_len
        if context + output_len > info.max_model_len:
            length = f"the maximum length of {info.max_model_len} tokens"
            return Room(0, f"{length}, which is set by {info.max_model_len_source}")

        def limit_at(batch: int) -> str | None:
            return self._backend.exceeded_limit(self._workload.shape({context: batch}))

        largest = largest_passing(lambda batch: not limit_at(batch), MAX_BATCH)
        return Room(largest, limit_at(largest + 1) or f"{MAX_BATCH} requests")

    def _summarise(
        self, context: int, batch: int, runs: Sequence[Run], timings: Sequence[Timing]
    ) -> Point:
        timing = pooled(timings)
        tpot = timing.tpot_ms(self._speculative)
        tpots = [repeat.tpot_ms(self._speculative) for repeat in timings]
        medians = [repeat.step_ms_median for repeat in timings]
        margin = self._margin(timings) if len(timings) > 1 else None
        median, p90, p99 = map(float, np.percentile(timing.step_ms, [50, 90, 99]))
        asked, devices = self._contexts[context], self._provenance.devices
        return Point(
            context=context,
            batch=batch,
            tpot_ms=tpot,
            tokens_per_s=batch * 1000 / tpot,
            tokens_per_s_per_user=1000 / tpot,
            tokens_per_s_per_device=batch * 1000 / tpot / devices if devices else None,
            step_ms_median=median,
            step_ms_p90=p90,
            step_ms_p99=p99,
            spread=None if margin is None else (max(medians) - min(medians)) / median,
            timed_steps=len(timing.step_ms),
            admission_ms=statistics.median(float(first_token_ms(run.events).max()) for run in runs),
            fill_ms=statistics.median(run.fill_ms for run in runs),
            prefilled_tokens=max(run.prefilled_tokens for run in runs),
            preemptions=max(run.preemptions for run in runs),
            fidelity="+".join(sorted(set().union(*(run.fidelities for run in runs)))) or None,
            requested_context=None if asked == context else asked,
            tpot_ms_median=timing.tpot_ms_median,
            tpot_ms_mean=timing.tpot_ms_mean,
            tpot_ms_low=None if margin is None else tpot / (1 + margin),
            tpot_ms_high=None if margin is None else tpot * (1 + margin),
            repeat_tpot_ms=tpots,
            noisy=None if margin is None else margin > self._noise_limit,
            device_step_ms=timing.device_step_ms,
            acceptance_length=timing.acceptance_length if self._speculative else None,
            accepted_tokens=timing.accepted_tokens if self._speculative else None,
            drafted_tokens=timing.drafted_tokens if self._speculative else None,
        )

    def _result(self, complete: bool) -> BenchResult:
        result = BenchResult(
            complete=complete,
            points=[self._points[key] for key in sorted(self._points)],
            skipped=list(self._skipped.values()),
            max_batch=self._max_batch,
            provenance=self._provenance,
        )
        warnings = [*self._backend.warnings(), *caveats.of_sweep(result)]
        return result.model_copy(update={"warnings": warnings})

    def _announce(self, message: str, result: BenchResult | None = None) -> None:
        self._on_progress(Progress(message, self._done, self._total, result))


def largest_passing(passes: Callable[[int], bool], most: int) -> int:
    """Doubles and then bisects, so it never tries more than twice the answer. 0 if none passes."""
    good, bad = 0, most + 1
    while bad - good > 1:
        trial = min(max(1, 2 * good), most) if bad > most else (good + bad) // 2
        good, bad = (trial, bad) if passes(trial) else (good, trial)
    return good
