"""Runs one trial, and holds what it measured against its forecast."""

import math
from typing import NamedTuple

from kvfill.errors import KVFillError
from kvfill.measure.backend import MAX_PROMPT_TOKENS, TrafficBackend
from kvfill.measure.caveats import Caveat
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.sizing.figures import trial_of
from kvfill.measure.sizing.learning import Lesson
from kvfill.measure.sizing.observation import Observation
from kvfill.measure.sizing.plan import Plan, schedule_of
from kvfill.measure.sizing.replica import ReplicaModel
from kvfill.measure.sizing.result import Failure, Limit, Trial
from kvfill.measure.sizing.simulation import TICKS
from kvfill.measure.sizing.slo import SLO, SUMS, Tallies

# A trial whose time for a token is this near to its forecast came out as forecast.
TOLERANCE = 0.05
COUNTS = ("requests", "queued", "preemptions", "refused")


class Setting(NamedTuple):
    replicas: int
    limit: Limit
    multiple: float = 1.0  # of the traffic


class Attempt(NamedTuple):
    """A trial that is yet to be run."""

    setting: Setting
    plan: Plan
    pool: Tallies | None  # None for a share that was chosen without knowing the server

    @property
    def fits_the_client(self) -> bool:
        return bool(self.plan.arrivals["prompt_len"].sum() <= MAX_PROMPT_TOKENS)


class TrialOutcome(NamedTuple):
    trial: Trial
    lesson: Lesson
    caveats: list[Caveat]  # of the server
    expected: list[Failure]

    @property
    def is_upset(self) -> bool:
        """It passed where it was forecast to fail, or the other way round."""
        return self.trial.passed == bool(self.expected)

    @property
    def agrees(self) -> bool:
        return self.trial.failures == self.expected and self.error <= TOLERANCE

    @property
    def error(self) -> float:
        trial = self.trial
        return abs(math.log((trial.held_ms or 1) / (trial.forecast_ms or trial.held_ms or 1)))


def run_trial(
    attempt: Attempt, model: ReplicaModel, slo: SLO, backend: TrafficBackend, workload: Workload
) -> TrialOutcome:
    setting, plan, pool = attempt
    if not attempt.fits_the_client:
        raise KVFillError(
            f"one replica's share has {plan.arrivals['prompt_len'].sum():,} prompt tokens, and "
            f"this client holds {MAX_PROMPT_TOKENS:,} at once: give a shorter --window"
        )
    simulated = plan.forecast(model, slo)
    forecast, ticks = simulated.windows[:1], simulated.ticks
    # Reading the cache's use holds up the server, so within the window it is read only once.
    fullest = ticks["start"][ticks["peak_cache"].argmax()]
    ends = simulated.progress["ended"].max()
    read_at = (fullest + min(ends, fullest + slo.window / TICKS)) / 2
    schedule = schedule_of(plan, workload, plan.routes(backend.num_front_ends, slo))
    replay = backend.play(schedule, plan.lead, plan.lead + plan.seconds, read_at)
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
    outcome = TrialOutcome(
        trial.model_copy(update=figures), lesson, replay.caveats, slo.failures(expected)
    )
    # An overloaded replica is as forecast if it fails at all: its times grow with any small error.
    figures["as_forecast"] = not outcome.is_upset and bool(failures or outcome.error <= TOLERANCE)
    return outcome._replace(trial=trial.model_copy(update=figures))


def _with_share(pool: Tallies, forecast: Tallies, measured: Tallies) -> Tallies:
    """The pool's window, with one replica's part in it as measured."""
    tally = pool.copy()
    for name in SUMS:
        others = pool[name] - forecast[name]
        tally[name] = (others.clip(0) if name in COUNTS else others) + measured[name]
    return tally
