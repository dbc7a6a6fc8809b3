"""What `bench` returns. Fields are never removed or renamed."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from kvfill.measure.explain.result import Explanation
from kvfill.measure.results.models import Measured, Model, Provenance, Skipped, Target

BY_THE_TARGET = "--max-tpot-ms"  # as `MaxBatch.limited_by`


class Series(NamedTuple):
    """One context, or one mix of them."""

    context: int
    mix: str

    def __str__(self) -> str:
        return (
            f"mix {self.mix} (mean {self.context:,})" if self.mix else f"context {self.context:,}"
        )

    @property
    def in_words(self) -> str:
        """To open a sentence with."""
        if self.mix:
            return f"With contexts of {self.context:,} tokens on average (the mix {self.mix})"
        return f"With contexts of {self.context:,} tokens"


class Point(Model):
    """One batch at one context, over all its repeats."""

    context: int
    batch: int
    tpot_ms: float
    tokens_per_s: float
    tokens_per_s_per_user: float
    step_ms_median: float
    step_ms_p90: float
    step_ms_p99: float
    spread: float | None = None
    timed_steps: int
    admission_ms: float
    fill_ms: float | None = None
    prefilled_tokens: int
    preemptions: int
    fidelity: str | None = None
    requested_context: int | None = None
    tpot_ms_median: float | None = None
    tpot_ms_mean: float | None = None
    tpot_ms_low: float | None = None
    tpot_ms_high: float | None = None
    repeat_tpot_ms: list[float] = []
    noisy: bool | None = None
    device_step_ms: float | None = None
    acceptance_length: float | None = None
    accepted_tokens: int | None = None
    drafted_tokens: int | None = None
    tokens_per_s_per_device: float | None = None
    cache_usage: float | None = None
    mix: str | None = None
    percentile_ms: float | None = None
    percentile_ms_low: float | None = None
    percentile_ms_high: float | None = None
    repeat_tpot_ms_mean: list[float] = []
    repeat_percentile_ms: list[float] = []
    engine_step_ms: float | None = None
    cuda_graph: bool | None = None
    power_w: float | None = None
    clock_mhz: float | None = None
    explanation: Explanation | None = None

    @property
    def mean_ms(self) -> float:
        return 1000 / self.tokens_per_s_per_user

    @property
    def steps_per_run(self) -> int:
        return self.timed_steps // len(self.repeat_tpot_ms)

    @property
    def series(self) -> Series:
        return Series(self.context, self.mix or "")


class MaxBatch(Model):
    """The largest batch that was measured under the target at one context."""

    context: int
    batch: int
    tpot_ms: float | None = None
    limited_by: str
    mix: str | None = None
    # The range of batches that noise leaves open.
    batch_low: int | None = None
    batch_high: int | None = None


class BenchProvenance(Provenance):
    strategy: dict[str, Any]
    strategy_reason: str | None = None  # where `auto` or `real` chose it
    output_len: int
    repeats: int
    precision: float | None = None
    max_tpot_ms: float | None = None
    percentile: float | None = None
    starts: int | None = None  # With several, each of a point's repeats is one start.
    uncached_prompt_tokens: int | None = None  # of each prompt, which the engine computed

    @property
    def target(self) -> Target | None:
        return Target(self.max_tpot_ms, self.percentile) if self.max_tpot_ms else None


class BenchResult(Measured):
    """A sweep."""

    points: list[Point]
    skipped: list[Skipped]
    max_batch: list[MaxBatch]
    provenance: BenchProvenance


# Each by the name of its configuration.
Sweeps: TypeAlias = Mapping[str, BenchResult]


def by_series(sweeps: Sweeps) -> dict[Series, dict[str, list[Point]]]:
    """Each configuration's points there, in the order of their batches."""
    found: dict[Series, dict[str, list[Point]]] = defaultdict(dict)
    for name, result in sweeps.items():
        for point in sorted(result.points, key=lambda point: point.batch):
            found[Series(point.context, point.mix or "")].setdefault(name, []).append(point)
    return dict(sorted(found.items()))
