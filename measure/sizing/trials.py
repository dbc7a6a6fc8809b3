"""Runs one trial, and holds what it measured against its forecast."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.backend import MAX_PROMPT_TOKENS, TrafficBackend
from kvfill.measure.caveats import Caveat
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.sizing.figures import trial_of
from kvfill.measure.sizing.learning import Lesson
from kvfill.measure.sizing.observation import Observation
from kvfill.measure.sizing.plan import Plan
from kvfill.measure.sizing.replica import ReplicaModel
from kvfill.measure.sizing.result import Failure, Limit, Trial
from kvfill.measure.sizing.schedule import Schedule
from kvfill.measure.sizing.simulation import Simulated
from kvfill.measure.sizing.slo import SLO, TICKS, Tallies, first_mean_of

# A trial whose time for a token is this near to its forecast came out as forecast.
TOLERANCE = 0.05
# A queue multiplies any error, so the mean time to the first token may be so many times as far off.
FIRST_TOKEN_SLACK = 2
COUNTS = ("requests", "queued", "preemptions", "refused", "first_tokens", "slow_first_tokens")


class Setting(NamedTuple):
    replicas: int
    limit: Limit
    multiple: float = 1.0  # of the traffic
    skipped: int = 0  # harder shares


class Attempt(NamedTuple):
    """A trial that is yet to be run."""

    setting: Setting
    plan: Plan
    pool: Tallies | None  # None for a share that was chosen without knowing the server

    @property
    def prompt_tokens(self) -> int:
        fills = sum(fill.tokens for fill in self.plan.fills)
        return int(self.plan.arrivals["prompt_len"].sum()) + fills

    @property
    def fits_the_client(self) -> bool:
        return self.prompt_tokens <= MAX_PROMPT_TOKENS


class TrialOutcome(NamedTuple):
    trial: Trial
    lesson: Lesson
    caveats: list[Caveat]  # of the server
    expected: list[Failure]
    forecast_mean_ttft_ms: float

    @property
    def is_upset(self) -> bool:
        """It passed where it was forecast to fail, or the other way round."""
        return self.trial.passed == bool(self.expected)

    @property
    def agrees(self) -> bool:
        return self.trial.failures == self.expected and self.error <= TOLERANCE

    @property
    def error(self) -> float:
        trial, first = self.trial, self.trial.ttft_ms.mean if self.trial.ttft_ms else None
        return _apart((trial.held_ms, trial.forecast_ms), (first, self.forecast_mean_ttft_ms))


def are_alike(one: Trial, other: Trial) -> bool:
    firsts = [trial.ttft_ms.mean if trial.ttft_ms else None for trial in (one, other)]
    apart = _apart((one.held_ms, other.held_ms), firsts)
    return one.failures == other.failures and apart <= TOLERANCE


def _apart(tokens: Sequence[float | None], first_tokens: Sequence[float | None]) -> float:
    ratios = [abs(math.log(a / b)) if a and b else 0.0 for a, b in (tokens, first_tokens)]
    return max(ratios[0], ratios[1] / FIRST_TOKEN_SLACK)


def run_trial(
    attempt: Attempt, model: ReplicaModel, slo: SLO, backend: TrafficBackend, workload: Workload
) -> TrialOutcome:
    setting, plan, pool = attempt
    if not attempt.fits_the_client:
        raise KVFillError(
            f"one replica's share has {attempt.prompt_tokens:,} prompt tokens, and "
            f"this client holds {MAX_PROMPT_TOKENS:,} at once: give a shorter --window"
        )
    simulated = plan.forecast(model, slo)
    forecast, ticks = simulated.windows[:1], simulated.ticks
    # Reading the cache's use holds up the server, so within the window it is read only once.
    fullest = ticks["start"][ticks["peak_cache"].argmax()]
    ends = simulated.progress["ended"].max()
    read_at = (fullest + min(ends, fullest + slo.window / TICKS)) / 2
    schedule, prefill = Schedule(plan, workload), model.prefill
    replay = backend.play(
        schedule.requests(plan.routes(backend.num_front_ends, slo)),
        plan.lead,
        plan.lead + plan.seconds,
        read_at,
        schedule.warm_cache(prefill.rules.block_size, model.limits.cache_tokens) if prefill else (),
        plan.grace,
    )
    seen = Observation(plan, replay, model, slo)
    lesson = Lesson.of(seen)
    trial = trial_of(seen, model.limits, setting.replicas, setting.multiple)
    expected = forecast if pool is None else pool
    failures = slo.failures(_with_share(expected, forecast, seen.tally()))
    forecast_ms = 1000 * float(slo.statistic(forecast)[0]) or None
    figures = {
        "passed": not failures,
        "failures": failures,
        "limit": setting.limit,
        "forecast_ms": forecast_ms,
        "pool_ms": None if pool is None else 1000 * float(slo.statistic(pool)[0]),
        "schedule": plan.digest if pool is None else None,
    }
    if prefill:
        figures["forecast_ttft_ms"] = 1000 * float(slo.first_statistic(forecast)[0]) or None
        figures["pool_ttft_ms"] = None if pool is None else 1000 * slo.first_statistic(pool)[0]
        figures["forecast_hit_rate"] = _hit_rate(plan, simulated)
    outcome = TrialOutcome(
        trial.model_copy(update=figures),
        lesson,
        replay.caveats,
        slo.failures(expected),
        1000 * float(first_mean_of(forecast)[0]),
    )
    # An overloaded replica is as forecast if it fails at all: its times grow with any small error.
    figures["as_forecast"] = not outcome.is_upset and bool(failures or outcome.error <= TOLERANCE)
    return outcome._replace(trial=trial.model_copy(update=figures))


def _hit_rate(plan: Plan, simulated: Simulated) -> float | None:
    """Of the requests that the server's metrics count: those with a first token after the lead."""
    firsts = simulated.progress["arrived"] + simulated.first_token_s
    counted = np.flatnonzero(firsts > plan.lead)
    tokens = plan.arrivals["prompt_len"][counted].sum()
    return float(simulated.progress["hit"][counted].sum() / tokens) if tokens else None


def _with_share(pool: Tallies, forecast: Tallies, measured: Tallies) -> Tallies:
    """The pool's window, with one replica's part in it as measured."""
    tally = pool.copy()
    for name in COUNTS:
        tally[name] = (pool[name] - forecast[name]).clip(0) + measured[name]
    tally["first_total_s"] += measured["first_total_s"] - forecast["first_total_s"]
    # A trial also times the requests that it cuts off, so its times are not just a part of the
    # pool's. Only its error for each of them carries over.
    expected, timed = forecast["times"][0], measured["times"][0]
    if expected and timed:
        for name in ("total_s", "slow_times"):
            error = measured[name] / timed - forecast[name] / expected
            tally[name] += min(expected, pool["times"][0]) * error
    elif timed:
        for name in ("times", "total_s", "slow_times"):
            tally[name] += measured[name]
    return tally
