"""What `size` returns, and what its JSON holds. Fields are never removed or renamed."""

from typing import Any, Literal, TypeAlias

from kvfill.measure.config_types import Count, Positive
from kvfill.measure.results.models import Measured, Model, Provenance, Target

Failure: TypeAlias = Literal["target", "queue", "preemption"]


class Spread(Model):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Moment(Model):
    """A sixtieth of a trial."""

    time_s: float
    decoding: int
    waiting: int
    tpot_ms: float | None
    cache_usage: float | None


class Trial(Model):
    """One replica's share of the window, sent to the server."""

    replicas: Count
    traffic_multiple: Positive
    passed: bool
    failures: list[Failure]
    void: bool = False  # Its warm start was misjudged, so it does not count.
    start_s: float  # in the trace
    requests: int
    warm_requests: int
    peak_requests: int
    queued_requests: int
    tokens_per_s: float
    timed_steps: int
    held_ms: float | None  # what is held to the target
    tpot_ms_mean: float | None
    gap_ms: Spread | None
    request_tpot_ms: Spread | None
    wait_ms: Spread | None
    send_lag_ms: Spread | None
    engine_step_ms: float | None
    acceptance_length: float | None
    cache_usage_peak: float | None
    cache_usage_mean: float | None
    preemptions: int
    prefilled_tokens: int
    fidelity: str | None
    fill_share: float | None
    # For each request, in the order of arrival.
    each_tpot_ms: list[float | None]
    each_wait_ms: list[float | None]
    moments: list[Moment]


class TrafficSummary(Model):
    """The whole trace and its busiest window, where each token takes as long as the target."""

    requests: Count
    seconds: Positive
    requests_per_s: Positive
    tokens_per_s: Positive  # of output
    window_start_s: float
    window_s: Positive
    window_requests_per_s: Positive
    window_tokens_per_s: Positive
    peak_requests: int
    # For equal parts of `seconds`.
    mean_loads: list[float]
    peak_loads: list[float]


class SizeProvenance(Provenance):
    strategy: dict[str, Any]
    strategy_reason: str | None = None
    prompts: str
    max_tpot_ms: Positive
    percentile: float | None = None
    rate: float | None = None
    window: float
    price_per_gpu_hour: Positive | None = None
    starts: int | None = None

    @property
    def target(self) -> Target:
        return Target(self.max_tpot_ms, self.percentile)


class SizeResult(Measured):
    """It has `replicas` once they are confirmed. A complete one lacks them if no number will do."""

    complete: bool
    replicas: Count | None = None
    devices: Count | None = None
    headroom: Positive | None = None  # the most that they held, as a multiple of the traffic
    # The most that one replica was seen to hold, and the least that it failed at.
    requests_per_s_per_replica: Positive | None = None
    requests_per_s_that_failed: Positive | None = None
    tokens_per_s_per_replica: Positive | None = None
    cost_per_million_tokens: Positive | None = None  # of output, at the trace's mean rate
    cost_per_million_tokens_at_full_load: Positive | None = None
    trials: list[Trial]
    traffic: TrafficSummary
    provenance: SizeProvenance

    @property
    def plain_trials(self) -> list[Trial]:
        """Those that count, with the traffic as it is."""
        return [trial for trial in self.trials if trial.traffic_multiple == 1 and not trial.void]

    @property
    def holding_trial(self) -> Trial | None:
        """The slowest with the answer's replicas."""
        trials = [trial for trial in self.plain_trials if trial.replicas == self.replicas]
        return max(trials, key=lambda trial: trial.held_ms or 0, default=None)

    @property
    def failing_trial(self) -> Trial | None:
        """The one with the most replicas that failed."""
        trials = [trial for trial in self.plain_trials if not trial.passed]
        return max(trials, key=lambda trial: trial.replicas, default=None)
