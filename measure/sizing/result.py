"""What `size` returns, and what its JSON holds. Fields are never removed or renamed."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, TypeAlias

from pydantic import Field

from kvfill.measure.config_types import Count, Positive
from kvfill.measure.results.models import Measured, Model, Provenance, Target

Failure: TypeAlias = Literal["target", "first_token", "queue", "preemption", "refusal"]
Limit: TypeAlias = Literal["time", "first_token", "cache", "slots"]
PoolRole: TypeAlias = Literal["decode", "prefill", "both"]
Role: TypeAlias = Literal["decode", "prefill", "both", "split"]
Router: TypeAlias = Literal["least-loaded", "round-robin", "session-hash"]
Unit: TypeAlias = Literal["tokens", "requests"]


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
    held_ms: float | None = None


class Trial(Model):
    """One replica's share of a window, sent to the server.

    It has passed if the pool meets the target with this share as measured and the rest simulated.
    """

    replicas: Count
    traffic_multiple: Positive
    passed: bool
    failures: list[Failure]
    void: bool = False  # It does not count, as when a second run did not bear it out.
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
    limit: Limit | None = None  # that its window and its share are the worst for
    requests_per_s: float | None = None  # that were served, each by its share of its tokens
    refused_requests: int = 0
    preempted_share: float | None = None  # of the requests' time
    client_was_slow: bool = False
    # The simulation's `held_ms` before the trial: for this share, and for the whole pool.
    forecast_ms: float | None = None
    pool_ms: float | None = None
    as_forecast: bool | None = None
    schedule: str | None = None  # Equal for trials that send the same requests at the same times.
    role: PoolRole = "decode"
    # With prefill, of the requests that arrive in the window.
    ttft_ms: Spread | None = None
    each_ttft_ms: list[float | None] = Field(default_factory=list)
    held_ttft_ms: float | None = None
    forecast_ttft_ms: float | None = None
    pool_ttft_ms: float | None = None
    prefix_hit_rate: float | None = None  # of the prompt tokens, by the server's metrics
    forecast_hit_rate: float | None = None
    warm_cache_tokens: int | None = None  # that the prefix cache had for no request in flight
    warm_up_s: float | None = None  # that it took to fill them

    @property
    def is_plain(self) -> bool:
        """It counts, and had the traffic as it is."""
        return self.traffic_multiple == 1 and not self.void


class TrafficSummary(Model):
    """The whole trace and its hardest window, where each token takes as long as the target."""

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
    began_at: datetime | None = None  # the log's own date of time zero
    repeats: bool = False  # It ends before a pool is full, so it was taken to have gone on before.
    prompt_tokens_per_s: Positive | None = None  # before any prefix cache


class PoolEstimate(Model):
    """What the simulation says of one pool."""

    replicas: Count
    failures: list[Failure]
    held_ms: float  # in its worst window
    failing_share: float  # of the windows with traffic
    each_held_ms: list[float | None]  # the worst, for equal parts of the traffic's `seconds`
    # With prefill, the same of its first tokens.
    held_ttft_ms: float | None = None
    each_ttft_ms: list[float | None] = Field(default_factory=list)
    prefix_hit_rate: float | None = None  # over the whole trace


class Needed(Model):
    """The replicas for another question. None if it takes more than `most_replicas`."""

    replicas: int | None
    start_s: float | None = None  # of an hour
    router: Router | None = None
    traffic_multiple: Positive | None = None
    max_tpot_ms: Positive | None = None
    max_ttft_ms: Positive | None = None


class SlowPrompts(Model):
    """Those whose first token would miss the target on an idle replica too, and the slowest."""

    count: Count
    start_s: float  # when it arrives
    tokens: int
    uncached_tokens: int
    ms: float
    shared_tokens: int  # that an earlier request began with, on whatever replica


class Estimates(Model):
    """None of these was tried."""

    most_replicas: Count  # that were simulated
    pool: PoolEstimate
    one_replica_down: PoolEstimate | None
    by_hour: list[Needed] = Field(default_factory=list)
    by_router: list[Needed] = Field(default_factory=list)
    by_traffic: list[Needed] = Field(default_factory=list)
    by_target: list[Needed] = Field(default_factory=list)


class Obstacle(Model):
    """What misses the target however many replicas there are."""

    cause: Literal["every_request", "request", "session", "traffic", "prompts"]
    start_s: float  # when the request arrives
    context: int
    ms: float  # for a token of it, with nothing beside it
    at_once: int


class SizeProvenance(Provenance):
    strategy: dict[str, Any]
    strategy_reason: str | None = None
    prompts: str
    max_tpot_ms: Positive | None  # None for a prefill pool
    percentile: float | None = None
    rate: float | None = None
    window: float
    price_per_gpu_hour: Positive | None = None
    starts: int | None = None
    router: Router | None = None
    percentile_of: Unit = "tokens"
    replicas: Count | None = None  # of a pool that was given, and not searched for
    role: Role = "decode"
    max_ttft_ms: Positive | None = None  # None for a decode pool

    @property
    def target(self) -> Target | None:
        return Target(self.max_tpot_ms, self.percentile) if self.max_tpot_ms else None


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
    cost_per_hour: Positive | None = None
    cost_per_month: Positive | None = None
    estimates: Estimates | None = None
    obstacle: Obstacle | None = None
    decided_by: Limit | None = None  # what one replica fewer would miss, or one comes nearest to
    # With prefill, as measured in all of the answer's trials.
    ttft_ms: Spread | None = None
    timed_first_tokens: int | None = None
    prefix_hit_rate: float | None = None
    slow_prompts: SlowPrompts | None = None
    # With the role `split`: its two pools, of which the figures above are the sums.
    pools: dict[PoolRole, "SizeResult"] = Field(default_factory=dict)
    prefill_per_decode: Positive | None = None  # in replicas
    # With `--replicas` and several starts, the mean TPOT and TTFT of the same requests in each.
    start_ttft_ms: list[float] = Field(default_factory=list)
    start_tpot_ms: list[float] = Field(default_factory=list)
    trials: list[Trial]
    traffic: TrafficSummary
    provenance: SizeProvenance

    @property
    def deciding_limits(self) -> str | None:
        """Of each pool."""
        limits = (pool.decided_by for pool in self.pools.values() or [self])
        return ", ".join(filter(None, limits)) or None

    @property
    def plain_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.is_plain]

    @property
    def holding_trial(self) -> Trial | None:
        """The slowest that passed with the answer's replicas."""
        trials = [t for t in self.plain_trials if t.replicas == self.replicas and t.passed]
        by_first_token = self.decided_by == "first_token"
        return max(
            trials,
            key=lambda t: (t.held_ttft_ms if by_first_token else t.held_ms) or 0,
            default=None,
        )

    @property
    def first_token_trials(self) -> list[Trial]:
        return stretches_tried(self.trials, self.replicas or self.provenance.replicas)

    @property
    def failing_trial(self) -> Trial | None:
        """The one with the most replicas that failed."""
        most = self.replicas or math.inf
        trials = [t for t in self.plain_trials if not t.passed and t.replicas < most]
        return max(trials, key=lambda trial: trial.replicas, default=None)


def stretches_tried(trials: Iterable[Trial], replicas: int | None) -> list[Trial]:
    """For each stretch whose first tokens were timed with so many replicas, its last trial."""
    timed = (t for t in trials if t.is_plain and t.replicas == replicas and t.ttft_ms)
    return list({(trial.start_s, len(trial.each_ttft_ms)): trial for trial in timed}.values())


def first_tokens_of(trials: Iterable[Trial]) -> list[float]:
    return [ms for trial in trials for ms in trial.each_ttft_ms if ms is not None]
