"""The runs of one batch, and the point that they add up to."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvfill.measure.backend import Run
from kvfill.measure.caveats import Caveat
from kvfill.measure.inputs.lengths import Mix
from kvfill.measure.results.intervals import percentile_interval, relative_margin
from kvfill.measure.results.timer import Timing, first_token_ms, pooled
from kvfill.measure.sweep.checks import NOISY_PERCENT
from kvfill.measure.sweep.result import BenchProvenance, Point

# The fields that a point takes from its runs, and how it makes one value of several.
FIGURES: dict[str, Callable[[Sequence[Any]], Any]] = {
    **dict.fromkeys(("prefilled_tokens", "preemptions", "cache_usage"), max),
    **dict.fromkeys(("fill_ms", "power_w", "clock_mhz"), statistics.median),
    "engine_step_ms": statistics.fmean,
    "cuda_graph": all,
}


class Repeats:
    def __init__(self, provenance: BenchProvenance) -> None:
        self._provenance = provenance
        self._speculative = bool(provenance.num_speculative_tokens)
        self._timings: list[Timing] = []
        self._figures: list[dict[str, Any]] = []
        self._admissions_ms: list[float] = []
        self._fidelities: set[str] = set()
        self.seconds = 0.0  # that the runs took
        self.output_len = 0  # of the last run, which may have been made longer
        self.caveats: dict[str, Caveat] = {}  # the last of each kind

    def __len__(self) -> int:
        return len(self._timings)

    def add(self, run: Run, timing: Timing) -> None:
        admission_ms = float(first_token_ms(run.timeline).max())
        self._timings.append(timing)
        # A sweep that kept every token would outgrow its use.
        self._figures.append({name: getattr(run, name) for name in FIGURES})
        self._admissions_ms.append(admission_ms)
        self.output_len = int(run.timeline.num_tokens.sum()) // timing.batch
        self.seconds += float(run.timeline.time.max())
        self._fidelities |= run.fidelities
        self.caveats |= {caveat.kind: caveat for caveat in run.caveats}

    @property
    def timed_steps(self) -> int:
        return sum(timing.num_steps for timing in self._timings)

    def margin(self) -> float:
        return relative_margin(pooled(self._timings).tpot_ms(self._speculative), self._tpots())

    def widest_margin(self) -> float:
        """Of the times that a gate judges."""
        means = [timing.tpot_ms_mean for timing in self._timings]
        tails = self._percentile(pooled(self._timings)).get("repeat_percentile_ms", means)
        return max(
            relative_margin(statistics.geometric_mean(x), x) for x in (self._tpots(), means, tails)
        )

    def point(self, mix: Mix, batch: int, requested_context: int | None) -> Point:
        timing, speculative = pooled(self._timings), self._speculative
        tpot, devices = timing.tpot_ms(speculative), self._provenance.devices
        medians = [repeat.step_ms_median for repeat in self._timings]
        margin = self.margin() if len(self) > 1 else None
        noise_limit = (self._provenance.precision or NOISY_PERCENT) / 100
        median, p90, p99 = map(float, np.percentile(timing.step_ms, [50, 90, 99]))
        tokens_per_s = timing.num_tokens / timing.seconds
        return Point(
            context=mix.context,
            mix=mix.label,
            batch=batch,
            tpot_ms=tpot,
            tokens_per_s=tokens_per_s,
            tokens_per_s_per_user=tokens_per_s / batch,
            tokens_per_s_per_device=tokens_per_s / devices if devices else None,
            step_ms_median=median,
            step_ms_p90=p90,
            step_ms_p99=p99,
            **self._percentile(timing),
            spread=None if margin is None else (max(medians) - min(medians)) / median,
            timed_steps=self.timed_steps,
            admission_ms=statistics.median(self._admissions_ms),
            **{name: self._over_repeats(name) for name in FIGURES},
            fidelity="+".join(sorted(self._fidelities)) or None,
            requested_context=requested_context,
            tpot_ms_median=timing.tpot_ms_median,
            tpot_ms_mean=timing.tpot_ms_mean,
            tpot_ms_low=None if margin is None else tpot / (1 + margin),
            tpot_ms_high=None if margin is None else tpot * (1 + margin),
            repeat_tpot_ms=self._tpots(),
            repeat_tpot_ms_mean=[each.tpot_ms_mean for each in self._timings],
            noisy=None if margin is None else margin > noise_limit,
            device_step_ms=timing.device_step_ms,
            acceptance_length=timing.acceptance_length if speculative else None,
            accepted_tokens=timing.accepted_tokens if speculative else None,
            drafted_tokens=timing.drafted_tokens if speculative else None,
        )

    def _tpots(self) -> list[float]:
        return [timing.tpot_ms(self._speculative) for timing in self._timings]

    def _percentile(self, timing: Timing) -> dict[str, Any]:
        """With speculation, it is of a step's time over the tokens that a step yields."""
        if (percentile := self._provenance.percentile) is None:
            return {}
        repeats = [each.step_ms / timing.acceptance_length for each in self._timings]
        low, high = percentile_interval(repeats, percentile, self.timed_steps)
        ms = float(np.percentile(timing.step_ms, percentile)) / timing.acceptance_length
        return {
            "percentile_ms": ms,
            "percentile_ms_low": min(low, ms),
            "percentile_ms_high": max(high, ms),
            "repeat_percentile_ms": [float(np.percentile(each, percentile)) for each in repeats],
        }

    def _over_repeats(self, name: str) -> Any:
        known = [figures[name] for figures in self._figures if figures[name] is not None]
        return FIGURES[name](known) if known else None
