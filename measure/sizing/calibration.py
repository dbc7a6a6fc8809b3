"""Short, steady batches, which show how a replica's step grows and where its limits lie."""

import heapq
import itertools
from typing import NamedTuple

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.backend import (
    SEARCHED_BATCH,
    BatchRefused,
    NeverTogether,
    Run,
    TrafficBackend,
    largest_passing,
)
from kvfill.measure.inputs.arrivals import Arrivals
from kvfill.measure.inputs.lengths import OneLength
from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.inputs.workload import Workload, longest_context
from kvfill.measure.results.timer import first_token_ms, time_run
from kvfill.measure.sizing.latency import LatencyModel
from kvfill.measure.sizing.prefill_calibration import calibrate_prefill, prefill_rules_of
from kvfill.measure.sizing.replica import FULL, CacheUse, Limits, ReplicaModel
from kvfill.measure.sizing.slo import SLO

STEPS = 20
# Batches grow until a token takes so many times the target.
REACH = 2.0
# Between two batches, more are measured while a straight line is off by more than this.
TOLERANCE, MOST_REFINEMENTS = 0.03, 16
SAMPLED_REQUESTS = 100_000
PREFILL_BATCH = 8  # A step of a prefill pool has few requests, and its time goes to their chunks.


class Calibration(NamedTuple):
    model: ReplicaModel
    cache_uses: list[CacheUse]
    largest_batch: int  # that was seen to decode together


def calibrate(
    backend: TrafficBackend, workload: Workload, arrivals: Arrivals, slo: SLO, most: int
) -> Calibration:
    """At the traffic's own contexts, and with up to `most` requests."""
    rules = prefill_rules_of(backend, workload) if slo.first_token else None
    batches = _Batches(backend, workload, slo.seconds)
    # So that no timed step pays for the engine's first use.
    backend.run(workload.made_up_prompts([2], 0), 2)
    longest = max(2, longest_context(backend.info, workload.output_len))
    for context in _contexts(arrivals, longest):
        batches.measure_curve(context, min(most, SEARCHED_BATCH if slo.decodes else PREFILL_BATCH))
    found = batches.calibration()
    if not (rules and slo.first_token):
        return found
    longest, latency = int(arrivals["prompt_len"].max()), found.model.latency
    prefill = calibrate_prefill(backend, workload, rules, latency, longest, slo.first_token)
    return found._replace(model=found.model._replace(prefill=prefill))


def _contexts(arrivals: Arrivals, longest: int) -> list[int]:
    """A short one, the mean over all tokens, and a long one if some are far longer."""
    some = arrivals[:: 1 + len(arrivals) // SAMPLED_REQUESTS]
    contexts = (some["prompt_len"] + some["output_len"] // 2).clip(max=longest)
    order = np.argsort(contexts)
    shares = np.cumsum(some["output_len"][order]) / some["output_len"].sum()
    low, high = contexts[order][np.searchsorted(shares, [0.05, 0.99])]
    mean = np.average(contexts, weights=some["output_len"])
    chosen = [min(low, mean / 4), mean, *([high] if high > 2 * mean else [])]
    return sorted({max(2, round(context)) for context in chosen})


class _Batches:
    def __init__(self, backend: TrafficBackend, workload: Workload, target: float) -> None:
        self._backend, self._workload, self._target = backend, workload, target
        self._curves: dict[int, dict[int, float]] = {}
        self._limits: dict[int, int] = {}  # for a context, the batch beyond which it was refused
        self._scatter: list[Floats] = []
        self._yields: list[float] = []
        self._uses: list[CacheUse] = []
        self._admissions: list[tuple[int, int, float]] = []  # requests, tokens and seconds

    def measure_curve(self, context: int, most: int) -> None:
        """It doubles the batch, and then looks for cliffs."""
        backend, workload, curve = (
            self._backend,
            self._workload,
            self._curves.setdefault(context, {}),
        )
        most = largest_passing(
            lambda batch: not backend.exceeded_limit(workload.shape({context: batch})),
            min([most, *self._limits.values()]),
        )
        batch = 1
        while batch <= most:
            largest = self._measure(context, batch)
            if largest is None:
                break
            if largest < batch:
                batch = most = self._limits[context] = max(largest, max(curve, default=0))
            elif batch == most or (batch > 1 and curve[batch] > REACH * self._target):
                break
            else:
                batch = min(2 * batch, most)
            if not batch or batch in curve:
                break
        self._refine(context)

    def calibration(self) -> Calibration:
        curves = {context: curve for context, curve in self._curves.items() if curve}
        if not curves:
            shortest = min(self._curves)
            raise KVFillError(f"no batch of requests with {shortest} tokens could be timed")
        half = self._workload.output_len / 2
        grown = {context + half: curve for context, curve in curves.items()}
        latency = LatencyModel.of_curves(grown, np.concatenate(self._scatter))
        latency = latency._replace(tokens_per_step=float(np.median(self._yields)))
        largest = max(map(max, curves.values()))
        limits = Limits(shares_prefixes=self._backend.caches_prefixes).fitted(self._uses)
        for context, batch in self._limits.items():
            tokens = (batch + 1) * (context + self._workload.output_len)
            if batch >= largest and limits.cache_share(batch + 1, tokens) < FULL:
                limits = limits._replace(slots=batch)
            elif not self._uses:  # Shorter requests did fit, so it is a cache that is not told of.
                limits = limits._replace(cache_tokens=min(limits.cache_tokens, tokens - context))
        return Calibration(ReplicaModel(latency, limits, self._admission()), self._uses, largest)

    def _refine(self, context: int) -> None:
        """The largest rise comes first. A rise that a line explains is left alone."""
        curve = self._curves[context]
        tolerance = max(TOLERANCE, float(np.median([*map(np.std, self._scatter), 0])))
        gaps: list[tuple[float, int, int, bool]] = []

        def note(batches: list[int], is_uneven: bool) -> None:
            for low, high in itertools.pairwise(batches):
                rise = curve[high] / curve[low] - 1
                if high - low > 1 and rise > 2 * tolerance and curve[high] > self._target / 4:
                    heapq.heappush(gaps, (-rise, low, high, is_uneven))

        note(sorted(curve), False)
        for _ in range(MOST_REFINEMENTS):
            if not gaps:
                return
            _, low, high, is_uneven = heapq.heappop(gaps)
            # Kernels and CUDA graphs change their shape just past a power of two.
            is_a_guess = is_uneven and low.bit_count() == 1
            batch = low + 1 if is_a_guess else (low + high) // 2
            if self._measure(context, batch) != batch:
                continue
            line = np.interp(batch, [low, high], [curve[low], curve[high]])
            if is_a_guess or abs(curve[batch] / line - 1) > tolerance:
                note([low, batch, high], True)

    def _measure(self, context: int, batch: int) -> int | None:
        """Returns the batch, or the most that ran together. None if our own client was too slow."""
        backend, workload = self._backend, self._workload
        try:
            run = backend.run(workload.prompts(OneLength(context), batch, 0), workload.output_len)
        except BatchRefused as refusal:
            return min(batch - 1, refusal.largest_batch)
        except NeverTogether:
            return None
        if run.client_was_slow:
            return None
        if run.preemptions:
            return batch * 3 // 4
        timing = time_run(run)
        if timing is None:
            return min(batch - 1, _most_together(run))
        speculates = backend.info.num_speculative_tokens > 0
        self._curves[context][batch] = timing.tpot_ms(speculates) / 1000
        self._scatter.append(timing.durations_ms / timing.step_ms_median)
        self._yields.append(float(timing.tokens_per_request.mean()) if speculates else 1.0)
        if run.cache_usage:
            self._uses.append(CacheUse(batch, batch * context, run.cache_usage))
        waited = float(np.max(first_token_ms(run.timeline))) - timing.step_ms_median
        self._admissions.append((batch, batch * context, max(0.0, waited) / 1000))
        return batch

    def _admission(self) -> tuple[float, float]:
        requests, tokens, seconds = np.array(self._admissions).T
        terms = np.stack([requests, tokens], axis=1)
        per_request, per_token = np.linalg.lstsq(terms, seconds, rcond=None)[0].clip(0)
        return float(per_request), float(per_token)


def _most_together(run: Run) -> int:
    line = run.timeline
    first_end = min(line.time[line.request == index].max() for index in np.unique(line.request))
    return len(np.unique(line.request[line.time <= first_end]))
