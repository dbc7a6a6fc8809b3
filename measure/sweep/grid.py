"""Measures points, and searches for the largest batch under a target."""

import itertools
import math
from functools import partial
from typing import NamedTuple

from kvfill.measure.backend import Backend, BatchRefused, NeverTogether, largest_passing
from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.http.caveats import ServerKind
from kvfill.measure.engines.warm_up import WarmUp, fitting_output, longer_output
from kvfill.measure.inputs.lengths import Mix
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.intervals import steps_for
from kvfill.measure.results.models import Skipped
from kvfill.measure.results.timer import time_run
from kvfill.measure.sweep import checks
from kvfill.measure.sweep.checks import MIN_STEPS
from kvfill.measure.sweep.config import MAX_PRECISE_REPEATS, MIN_PRECISE_REPEATS, BenchConfig
from kvfill.measure.sweep.explaining import Explain, with_explanations
from kvfill.measure.sweep.point import Repeats
from kvfill.measure.sweep.result import BY_THE_TARGET, BenchProvenance, BenchResult, MaxBatch, Point
from kvfill.measure.sweep.search import FAILED, BatchTime, bracket, next_batch, open_range
from kvfill.measure.sweep.target import time_of

# No engine takes more requests than this.
MAX_BATCH = 1 << 30
# An answer under this share of the target needs no confirming.
BEYOND_LUCK = 0.5
# Unless it is told how often, a sweep repeats a point until its times are known to within this, so
# that a gate can tell equal builds from unequal ones. It adds no run after so many seconds.
USUAL_PRECISION, USUAL_SECONDS = 0.02, 10.0
MOST_STEPS_FOR_PERCENTILE = 20_000


class Ceiling(NamedTuple):
    """How many requests of one mix can decode together, and what stops one more."""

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
        explain: Explain | None = None,
    ) -> None:
        self._backend = backend
        self._workload = workload
        self._config = config
        self._provenance = provenance
        self._on_progress = on_progress
        self._explain = explain
        # Each mix to measure, and the longest context that was asked for.
        self._mixes = workload.mixes(config.contexts)
        self._batches = list(dict.fromkeys(config.batches))
        self._ceilings: dict[Mix, Ceiling] = {}
        self._repeats: dict[tuple[Mix, int], Repeats] = {}
        self._points: dict[tuple[Mix, int], Point] = {}
        self._skipped: dict[tuple[Mix, int], Skipped] = {}
        self._untimed: dict[tuple[Mix, int], str] = {}  # why, of the skipped ones that would fit
        self._max_batch: list[MaxBatch] = []
        self._search_caveats: list[Caveat] = []
        self._done = 0
        self._total = len(self._mixes) * (len(self._batches) + bool(config.max_tpot_ms))

    def run(self) -> BenchResult:
        self._announce("Warming up")
        # So that the first point's admission does not pay for the engine's first use.
        self._backend.run(self._workload.made_up_prompts([2], 0), 2)
        for mix in self._mixes:
            for batch in self._batches:
                self._measure(mix, batch)
                self._done += 1
        if target := self._config.max_tpot_ms:
            for mix in self._mixes:
                self._max_batch.append(self._find_max_batch(mix, target))
                self._done += 1
                self._announce(f"{_name(mix)}, searched", self._result(complete=False))
        result = self._result(complete=True)
        if self._explain:
            timed = [(p, key[0], self._repeats[key].output_len) for key, p in self._points.items()]
            result = with_explanations(result, timed, self._explain, self._on_progress)
        self._announce("Measured", result)
        return result

    def _measure(self, mix: Mix, batch: int, again: bool = False) -> None:
        """It joins the result as a point, or as a skipped one. `again` adds to its repeats."""
        key = mix, batch
        if key in self._skipped or (key in self._points and not again):
            return
        repeats = self._repeats.setdefault(key, Repeats(self._provenance))
        if reason := self._repeat(mix, batch, repeats):
            self._points.pop(key, None)
            self._skipped[key] = Skipped(
                context=mix.context,
                mix=mix.label,
                batch=batch,
                reason=reason,
                largest_batch=self._ceiling(mix).largest_batch,
            )
        else:
            asked = self._mixes[mix]
            self._points[key] = repeats.point(mix, batch, None if asked == mix.longest else asked)
        self._announce(f"{_name(mix)}, batch {batch}", self._result(complete=False))

    def _repeat(self, mix: Mix, batch: int, repeats: Repeats) -> str | None:
        """Runs the batch as often as it takes. Returns why it cannot be timed, if it cannot."""
        ceiling = self._ceiling(mix)
        if batch > ceiling.largest_batch:
            return f"it exceeds {ceiling.limit}"
        shape = self._workload.shape_of(mix, batch)
        lengthen = partial(longer_output, self._backend, shape)
        warm_up = WarmUp(self._backend.info.is_on_gpu, shape.output_len, lengthen)
        least = len(repeats) + self._config.repeats
        for number in itertools.count(len(repeats)):
            if len(repeats) >= least and not self._needs_more(repeats, warm_up):
                break
            self._announce(f"{_name(mix)}, batch {batch}, run {number + 1}")
            try:
                prompts = self._workload.prompts(mix, batch, number)
                run = self._backend.run(prompts, warm_up.output_len)
                timing = time_run(run)
                if not run.preemptions and (timing is None or timing.num_steps < MIN_STEPS):
                    longer = fitting_output(self._backend, shape, 2 * warm_up.output_len)
                    if longer > warm_up.output_len:
                        warm_up.output_len = longer
                        continue
                if timing is None:
                    no_room = "there is no room for longer outputs"
                    raise NeverTogether("a request was preempted" if run.preemptions else no_room)
            except BatchRefused as refusal:
                self._ceilings[mix] = Ceiling(refusal.largest_batch, refusal.limit)
                return f"it exceeds {refusal.limit}"
            except NeverTogether as error:
                self._untimed[mix, batch] = str(error)
                return f"the whole batch never decoded together ({error})"
            if counted := warm_up.timed(run, timing, self._config.repeats):
                repeats.add(run, counted)
        return None

    def _needs_more(self, repeats: Repeats, warm_up: WarmUp) -> bool:
        precision, percentile = self._config.precision, self._config.percentile
        if percentile and repeats.timed_steps < min(
            steps_for(percentile), MOST_STEPS_FOR_PERCENTILE
        ):
            return True
        if len(repeats) >= MAX_PRECISE_REPEATS:
            return False
        if warm_up.wants_more:
            return True
        if precision is not None:
            return len(repeats) < MIN_PRECISE_REPEATS or repeats.margin() > precision / 100
        if "repeats" in self._config.model_fields_set or repeats.seconds > USUAL_SECONDS:
            return False
        return len(repeats) < MIN_PRECISE_REPEATS or repeats.widest_margin() > USUAL_PRECISION

    def _find_max_batch(self, mix: Mix, max_tpot_ms: float) -> MaxBatch:
        # The search counts in requests for each rank, since the fullest rank sets the pace.
        ranks = self._backend.info.num_ranks
        confirmed = {0}
        while True:
            ceiling = self._ceiling(mix)
            most = math.ceil(ceiling.largest_batch / ranks)
            batches = {
                math.ceil(batch / ranks): batch
                for of, batch in self._repeats
                if of is mix
                and batch <= ceiling.largest_batch
                and (batch % ranks == 0 or batch == ceiling.largest_batch)
            }
            trials = {size: self._trial(mix, batch) for size, batch in batches.items()}
            good, bad = bracket(trials, max_tpot_ms, most)
            if size := next_batch(trials, max_tpot_ms, most):
                self._measure(mix, min(size * ranks, ceiling.largest_batch))
            elif good not in confirmed and trials[good].high_ms > BEYOND_LUCK * max_tpot_ms:
                # It was chosen for having passed, which luck may have helped it to.
                confirmed.add(good)
                self._measure(mix, batches[good], again=True)
            else:
                break
        low, high = (
            min(size * ranks, ceiling.largest_batch)
            for size in open_range(trials, max_tpot_ms, most)
        )
        untimed = self._untimed.get((mix, batches.get(bad, 0)))
        found = MaxBatch(
            context=mix.context,
            mix=mix.label,
            batch=batches.get(good, 0),
            batch_low=low,
            batch_high=None if untimed else high,
            tpot_ms=self._points[mix, batches[good]].tpot_ms if good else None,
            limited_by=self._failure(mix, batches[bad]) if bad in batches else ceiling.limit,
        )
        misses = [batches[size] for size in sorted(trials) if trials[size].low_ms > max_tpot_ms]
        self._search_caveats += checks.of_search(found, misses, untimed, self._provenance)
        return found

    def _trial(self, mix: Mix, batch: int) -> BatchTime:
        point, percentile = self._points.get((mix, batch)), self._config.percentile
        return time_of(point, percentile, percentile) if point else FAILED

    def _failure(self, mix: Mix, batch: int) -> str:
        if (mix, batch) in self._untimed:
            return "what could be timed"
        if skipped := self._skipped.get((mix, batch)):
            return skipped.reason
        return "the KV cache" if self._points[mix, batch].preemptions else BY_THE_TARGET

    def _ceiling(self, mix: Mix) -> Ceiling:
        if mix not in self._ceilings:
            self._ceilings[mix] = self._find_ceiling(mix)
        return self._ceilings[mix]

    def _find_ceiling(self, mix: Mix) -> Ceiling:
        info = self._backend.info
        if mix.longest + self._config.output_len > info.max_model_len:
            length = f"the maximum length of {info.max_model_len} tokens"
            return Ceiling(0, f"{length}, which is set by {info.max_model_len_source}")

        def limit_at(batch: int) -> str | None:
            return self._backend.exceeded_limit(self._workload.shape_of(mix, batch))

        largest = largest_passing(lambda batch: not limit_at(batch), MAX_BATCH)
        return Ceiling(largest, limit_at(largest + 1) or f"{MAX_BATCH} requests")

    def _result(self, complete: bool) -> BenchResult:
        keys = sorted(self._points, key=lambda key: (key[0].context, key[0].label or "", key[1]))
        result = BenchResult(
            complete=complete,
            points=[self._points[key] for key in keys],
            skipped=list(self._skipped.values()),
            max_batch=self._max_batch,
            provenance=self._provenance,
        )
        of_single_points = [
            (self._points[mix, batch], caveat)
            for mix, batch in keys
            for caveat in (*mix.caveats_at(batch), *self._repeats[mix, batch].caveats.values())
        ]
        slow_client = [
            p for p, each in of_single_points if each.kind == ServerKind.SLOW_CLIENT.kind
        ]
        caveats = [
            *self._backend.caveats(),
            *(caveat for mix in self._mixes for caveat in mix.caveats),
            *checks.of_single_points(of_single_points),
            *checks.of_points(result.points, self._provenance, slow_client),
            *self._search_caveats,
        ]
        return result.with_caveats(caveats)

    def _announce(self, message: str, result: BenchResult | None = None) -> None:
        self._on_progress(Progress(message, self._done, self._total, result))


def _name(mix: Mix) -> str:
    return f"context {mix.label or mix.context}"
