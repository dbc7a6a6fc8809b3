"""The runs of one batch, and the point that they add up to."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kvfill.measure.backend import Run
from kvfill.measure.caveats import Caveat
from kvfill.measure.config import NOISY_PERCENT
from kvfill.measure.results.models import BenchProvenance, Point
from kvfill.measure.stats.intervals import relative_margin
from kvfill.measure.stats.search import Trial
from kvfill.measure.stats.timer import Timing, first_token_ms, pooled
from kvfill.measure.workload.lengths import Mix

Z_95 = 1.96


def trial_of(point: Point) -> Trial:
    if ms := point.percentile_ms:
        return Trial(ms, point.percentile_ms_low or ms, point.percentile_ms_high or ms)
    ms = point.tpot_ms
    return Trial(ms, point.tpot_ms_low or ms, point.tpot_ms_high or ms)


class Counts(NamedTuple):
    """What a point needs of a run. A sweep that kept every token would outgrow its use."""

    admission_ms: float
    fill_ms: float | None
    prefilled_tokens: int
    preemptions: int
    cache_usage: float | None


class Repeats:
    def __init__(self, provenance: BenchProvenance) -> None:
        self._provenance = provenance
        self._speculative = bool(provenance.num_speculative_tokens)
        self._timings: list[Timing] = []
        self._counts: list[Counts] = []
        self._fidelities: set[str] = set()
        self.caveats: dict[str, Caveat] = {}  # the last of each kind

    def __len__(self) -> int:
        return len(self._timings)

    def add(self, run: Run, timing: Timing) -> None:
        admission_ms = float(first_token_ms(run.timeline).max())
        self._timings.append(timing)
        self._counts.append(
            Counts(
                admission_ms, run.fill_ms, run.prefilled_tokens, run.preemptions, run.cache_usage
            )
        )
        self._fidelities |= run.fidelities
        self.caveats |= {caveat.kind: caveat for caveat in run.caveats}

    @property
    def timed_steps(self) -> int:
        return sum(timing.num_steps for timing in self._timings)

    def margin(self) -> float:
        return relative_margin(pooled(self._timings).tpot_ms(self._speculative), self._tpots())

    def point(self, mix: Mix, batch: int, requested_context: int | None) -> Point:
        timing, counts, speculative = pooled(self._timings), self._counts, self._speculative
        tpot, devices = timing.tpot_ms(speculative), self._provenance.devices
        medians = [repeat.step_ms_median for repeat in self._timings]
        margin = self.margin() if len(self) > 1 else None
        noise_limit = (self._provenance.precision or NOISY_PERCENT) / 100
        median, p90, p99 = map(float, np.percentile(timing.step_ms, [50, 90, 99]))
        percentile_ms, percentile_ms_low, percentile_ms_high = self._percentile(timing)
        usages = [each.cache_usage for each in counts if each.cache_usage is not None]
        return Point(
            context=mix.context,
            mix=mix.label,
            batch=batch,
            tpot_ms=tpot,
            tokens_per_s=batch * 1000 / tpot,
            tokens_per_s_per_user=1000 / tpot,
            tokens_per_s_per_device=batch * 1000 / tpot / devices if devices else None,
            cache_usage=max(usages, default=None),
            step_ms_median=median,
            step_ms_p90=p90,
            step_ms_p99=p99,
            percentile_ms=percentile_ms,
            percentile_ms_low=percentile_ms_low,
            percentile_ms_high=percentile_ms_high,
            spread=None if margin is None else (max(medians) - min(medians)) / median,
            timed_steps=self.timed_steps,
            admission_ms=statistics.median(each.admission_ms for each in counts),
            fill_ms=_median(each.fill_ms for each in counts),
            prefilled_tokens=max(each.prefilled_tokens for each in counts),
            preemptions=max(each.preemptions for each in counts),
            fidelity="+".join(sorted(self._fidelities)) or None,
            requested_context=requested_context,
            tpot_ms_median=timing.tpot_ms_median,
            tpot_ms_mean=timing.tpot_ms_mean,
            tpot_ms_low=None if margin is None else tpot / (1 + margin),
            tpot_ms_high=None if margin is None else tpot * (1 + margin),
            repeat_tpot_ms=self._tpots(),
            noisy=None if margin is None else margin > noise_limit,
            device_step_ms=timing.device_step_ms,
            acceptance_length=timing.acceptance_length if speculative else None,
            accepted_tokens=timing.accepted_tokens if speculative else None,
            drafted_tokens=timing.drafted_tokens if speculative else None,
        )

    def _tpots(self) -> list[float]:
        return [timing.tpot_ms(self._speculative) for timing in self._timings]

    def _percentile(self, timing: Timing) -> list[float] | list[None]:
        """With its 95% interval, which lies between the ranks that chance could have given it."""
        if self._provenance.percentile is None:
            return [None] * 3
        share = self._provenance.percentile / 100
        reach = Z_95 * math.sqrt(share * (1 - share) / self.timed_steps)
        shares = np.clip([share, share - reach, share + reach], 0, 1)
        return [float(ms) / timing.acceptance_length for ms in np.quantile(timing.step_ms, shares)]


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
