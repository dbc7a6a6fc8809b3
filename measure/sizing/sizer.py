"""Runs trials until the number of replicas is known."""

import functools

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.backend import MAX_PROMPT_TOKENS, SEARCHED_BATCH, Replay, TrafficBackend
from kvfill.measure.caveats import Caveat
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.models import Target
from kvfill.measure.sizing import checks, search
from kvfill.measure.sizing.answer import outcomes_of, result_of
from kvfill.measure.sizing.calibration import calibrate
from kvfill.measure.sizing.judge import TrialFigures
from kvfill.measure.sizing.pace import Simulation
from kvfill.measure.sizing.plan import Forecast, Plan, plan_of, schedule_of
from kvfill.measure.sizing.result import SizeProvenance, SizeResult, Trial
from kvfill.measure.sizing.search import Setting
from kvfill.measure.sizing.shares import shares_of
from kvfill.measure.sizing.traffic import Traffic, Window
from kvfill.text import counted

# A warm start that was off by this share of the trial's peak could have decided its outcome.
MISJUDGED, MAX_VOID_TRIALS = 0.1, 2
# With so much of the cache in use, requests wait for that, and not for --max-num-seqs.
FULL_CACHE = 0.85
# What a replica failed at is taken to be just over its limit.
JUST_UNDER = 0.99
# Unless a share comes this near to a known limit, the one with the most load is the hardest.
NEAR_A_LIMIT = 0.9


class Sizer:
    def __init__(
        self,
        backend: TrafficBackend,
        workload: Workload,
        traffic: Traffic,
        provenance: SizeProvenance,
        on_progress: OnProgress,
    ) -> None:
        self._backend, self._workload, self._traffic = backend, workload, traffic
        self._provenance, self._on_progress = provenance, on_progress
        self._target = Target(provenance.max_tpot_ms, provenance.percentile)
        self._trials: list[Trial] = []
        self._caveats: list[list[Caveat]] = []  # of each trial
        # How far the time that is held to the target lay above its forecast, as a tail does.
        self._tail = 1.0
        self._shares_of = functools.lru_cache(maxsize=64)(self._cut)
        self._announce("Finding the server's pace")
        self._replica = calibrate(backend, workload, traffic)

    def run(self) -> SizeResult:
        while setting := self._next_setting():
            more = f", {setting.multiple:g} times the traffic" if setting.multiple > 1 else ""
            name = f"Trial {len(self._trials) + 1}: {counted(setting.replicas, 'replica')}{more}"
            self._announce(name)
            self.try_out(setting)
            self._announce(name, self._result(complete=False))
        result = self._result(complete=True)
        self._on_progress(Progress("Sized", len(self._trials), len(self._trials), result))
        return result

    def try_out(self, setting: Setting, from_the_beginning: bool = False) -> Trial:
        forecast = self._forecast(setting)
        plan = plan_of(forecast, self._replica, from_the_beginning)
        replay = self._play(plan, forecast)
        figures = TrialFigures(plan, replay, self._replica, self._target)
        trial = figures.trial(*setting)
        self._learn(figures, trial, forecast.share)
        drift = self._drift(forecast, plan)
        # Too few requests at the start could make it pass, and too many could make it fail.
        is_doubtful = drift > MISJUDGED if trial.passed else drift < -MISJUDGED
        if is_doubtful and sum(each.void for each in self._trials) < MAX_VOID_TRIALS:
            trial, is_doubtful = trial.model_copy(update={"void": True}), False
        self._trials.append(trial)
        found = checks.of_trial(trial, self._target, drift if is_doubtful else None, replay.caveats)
        self._caveats.append(list(found))
        return trial

    def _next_setting(self) -> Setting | None:
        most = len(np.unique(self._traffic.window.trace.requests["session"]))
        choose = functools.partial(
            search.next_setting, outcomes_of(self._trials), self._expects, most
        )
        setting = choose(spent=len(self._trials))
        if setting and setting.multiple > 1:
            # More traffic than the client can hold is no reason to lose the answer.
            plan = plan_of(self._forecast(setting), self._replica)
            if plan.contexts.sum() > MAX_PROMPT_TOKENS:
                return choose(spent=search.ENOUGH_TRIALS)
        return setting

    def _cut(self, setting: Setting) -> list[Window]:
        window = self._traffic.multiplied(setting.multiple)
        return shares_of(window, setting.replicas, self._traffic.pace)

    def _forecast(self, setting: Setting) -> Forecast:
        """Every replica must hold its share, so the hardest stands for them all."""
        replica, pace = self._replica, self._traffic.pace
        forecasts = (Forecast(share, replica, pace) for share in self._shares_of(setting))
        return max(forecasts, key=lambda forecast: max(self._strain(forecast), NEAR_A_LIMIT))

    def _strain(self, forecast: Forecast) -> float:
        """How near it comes to the nearest of the replica's limits, which is 1."""
        replica, tokens = self._replica, forecast.tokens.max(initial=0)
        return max(
            forecast.held(self._target.percentile) * self._tail / self._traffic.pace,
            forecast.needed_slots() / min(replica.most_requests, SEARCHED_BATCH),
            float(tokens * self._cached_share(forecast) / replica.most_tokens),
        )

    def _expects(self, setting: Setting) -> bool:
        return self._strain(self._forecast(setting)) <= 1

    def _cached_share(self, forecast: Forecast) -> float:
        return forecast.distinct_share() if self._backend.caches_prefixes else 1.0

    def _play(self, plan: Plan, forecast: Forecast) -> Replay:
        if (tokens := plan.contexts.sum()) > MAX_PROMPT_TOKENS:
            raise KVFillError(
                f"one replica's share has {tokens:,} prompt tokens, and this client holds "
                f"{MAX_PROMPT_TOKENS:,} at once: give a shorter --window"
            )
        front_ends, seed = self._backend.num_front_ends, len(self._trials)
        schedule = schedule_of(plan, forecast, self._workload, front_ends, seed)
        return self._backend.play(schedule, plan.lead, plan.lead + plan.seconds)

    def _learn(self, figures: TrialFigures, trial: Trial, share: Window) -> None:
        """So that the next forecast of this very trial would have its outcome."""
        replica = self._replica
        replica.learn(figures.samples())
        forecast = Forecast(share, replica, self._traffic.pace)
        cached, slots = self._cached_share(forecast), forecast.needed_slots()
        tokens = forecast.tokens.max(initial=0) * cached
        replica.most_tokens = (figures.cache_tokens() or 0) * cached or replica.most_tokens
        if trial.preemptions or ("queue" in trial.failures and _is_full(trial)):
            replica.most_tokens = max(1, min(replica.most_tokens, tokens * JUST_UNDER))
        elif "queue" in trial.failures:
            replica.most_requests = max(JUST_UNDER, min(figures.peak_requests, slots * JUST_UNDER))
        else:
            replica.most_requests = max(replica.most_requests, figures.peak_requests, slots)
            replica.most_tokens = max(replica.most_tokens, tokens)
            expected = forecast.held(self._target.percentile)
            # Beyond the target a forecast stops slowing down, so it says nothing of the tail.
            if trial.held_ms and 0 < expected <= self._traffic.pace:
                self._tail = trial.held_ms / 1000 / expected

    def _drift(self, forecast: Forecast, plan: Plan) -> float:
        """How much more it should have begun with, by the pace that it showed."""
        opens, share = plan.start - plan.lead, forecast.share.trace
        now = Simulation(share, self._replica, self._traffic.pace)
        in_flight = np.count_nonzero((share.requests["time"] < opens) & (now.ends > opens))
        if abs(in_flight - plan.num_warm) < 2:  # One more or less is chance.
            return 0.0
        after, before = now.tokens_at(opens), forecast.simulation.tokens_at(opens)
        return (after - before) / float(max(after, before, forecast.tokens.max(initial=1)))

    def _result(self, complete: bool) -> SizeResult:
        result = result_of(self._trials, self._traffic.summary, self._provenance, complete)
        caveats = [*self._backend.caveats(), *self._traffic.caveats]
        return result.with_caveats([*caveats, *checks.of_result(result, self._caveats)])

    def _announce(self, message: str, result: SizeResult | None = None) -> None:
        done = len(self._trials)
        self._on_progress(Progress(message, done, max(search.ENOUGH_TRIALS, done + 1), result))


def _is_full(trial: Trial) -> bool:
    return (trial.cache_usage_peak or 0) > FULL_CACHE
