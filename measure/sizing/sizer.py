"""Simulates the pool, tries what the simulation finds worst, and learns, until the two agree."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from kvfill.errors import KVFillError
from kvfill.measure.backend import TrafficBackend
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.sizing import checks
from kvfill.measure.sizing.answer import answer_of, with_first_tokens
from kvfill.measure.sizing.calibration import calibrate
from kvfill.measure.sizing.estimates import with_estimates
from kvfill.measure.sizing.learning import Lesson, learned
from kvfill.measure.sizing.result import (
    SizeProvenance,
    SizeResult,
    first_tokens_of,
    stretches_tried,
)
from kvfill.measure.sizing.search import Simulator
from kvfill.measure.sizing.selection import (
    MOST_HEADROOM,
    attempt_at,
    attempt_at_full_load,
    limits_to_try,
    repeatable_attempts,
)
from kvfill.measure.sizing.slo import SLO
from kvfill.measure.sizing.traffic import Traffic
from kvfill.measure.sizing.trials import Attempt, Setting, TrialOutcome, are_alike, run_trial
from kvfill.text import counted

USUAL_TRIALS, MOST_TRIALS = 4, 24
# The same question is put to the server again until it comes out as forecast, or this often.
MOST_ATTEMPTS = 2
# Among many replicas, noise hides a difference of less than this.
RESOLUTION = 0.04
UNEVEN = 4
# A percentile of first tokens needs enough of them, so up to this many more stretches are tried.
MOST_STRETCHES = 30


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
        self._outcomes: list[TrialOutcome] = []
        self._lessons: list[Lesson] = []
        # For each answer that has stood: of each setting, and of any with more traffic.
        self._attempts: Counter[tuple[int | None, Setting | None]] = Counter()
        self._more_stretches = 0
        self._least = 1  # One fewer has failed a trial twice, which overrules any simulation.
        of_requests, most = provenance.percentile_of == "requests", traffic.most_in_flight
        slo = SLO(traffic.pace, provenance.percentile, of_requests, traffic.window)
        slo = slo._replace(first_token=traffic.first_token, decodes=provenance.role != "prefill")
        self._announce("Measuring how the server's step grows")
        # A search goes on to more traffic. A given pool needs only room for uneven shares.
        largest = (
            UNEVEN * -(-most // provenance.replicas)
            if provenance.replicas
            else MOST_HEADROOM * most
        )
        self._calibration = calibrate(backend, workload, traffic.counted, slo, largest)
        router = provenance.router or "least-loaded"
        model = self._calibration.model
        self.simulator = Simulator(traffic.parts, traffic.prefixes, model, slo, router, most)
        self._announce("Simulating the pool")
        self._replicas: int | None = 1
        self._replicas = self._answer_of(self.simulator)

    def run(self) -> SizeResult:
        if self._provenance.replicas:
            self._try_the_given_pool(self._provenance.replicas)
        else:
            while attempt := self._next_attempt():
                self._settle(attempt)
        self._announce("Estimating the rest")
        result = self._result(complete=True)
        self._on_progress(Progress("Sized", len(result.trials), len(result.trials), result))
        return result

    def run_once(self, attempt: Attempt) -> TrialOutcome:
        replicas, _, multiple, _ = attempt.setting
        more = f", {multiple:g} times the traffic" if multiple > 1 else ""
        name = f"Trial {len(self._outcomes) + 1}: {counted(replicas, 'replica')}{more}"
        self._announce(name)
        model, slo = self.simulator.model, self.simulator.slo
        outcome = run_trial(attempt, model, slo, self._backend, self._workload)
        self._outcomes.append(outcome)
        if outcome.trial.client_was_slow and not (outcome.trial.passed and outcome.agrees):
            self._void(-1)
        self._announce(name, self._result(complete=False))
        return self._outcomes[-1]

    def _try_the_given_pool(self, replicas: int) -> None:
        for attempt in repeatable_attempts(self.simulator, replicas):
            self._settle(attempt)
        # Those shares were chosen blind, so where they say otherwise, the real worst one is tried.
        passed = all(each.trial.passed for each in self._outcomes if not each.trial.void)
        if passed != bool(self._replicas):
            simulator = self.simulator
            limit = (simulator.nearest_target if self._replicas else simulator.limit_met)(replicas)
            self._settle(attempt_at(simulator, Setting(replicas, limit)))

    def _next_attempt(self) -> Attempt | None:
        for setting in self._settings():
            if self._attempts[self._replicas, setting] < MOST_ATTEMPTS:
                if len(self._outcomes) - self._more_stretches >= MOST_TRIALS:
                    raise KVFillError(
                        f"after {MOST_TRIALS} trials the answer still moves: the server's pace is "
                        "not steady. Nothing else may use the server or its machine meanwhile"
                    )
                return attempt_at(self.simulator, setting)
        if attempt := self._next_stretch():
            self._more_stretches += 1
            return attempt
        if not self._replicas or self._attempts[self._replicas, None] >= MOST_ATTEMPTS:
            return None
        return attempt_at_full_load(self.simulator, self._traffic, self._replicas)

    def _settings(self) -> Iterator[Setting]:
        """The trials that the answer must have had."""
        simulator, replicas = self.simulator, self._replicas
        if replicas:
            for limit in limits_to_try(simulator, replicas, self._lessons):
                yield Setting(replicas, limit)
        fewer = replicas - 1 if replicas else simulator.most_replicas
        if fewer >= self._least:
            yield Setting(fewer, simulator.limit_met(fewer))

    def _next_stretch(self) -> Attempt | None:
        """While the answer's trials have too few first tokens to judge by."""
        replicas, simulator = self._replicas, self.simulator
        if not (replicas and simulator.slo.first_token) or self._more_stretches >= MOST_STRETCHES:
            return None
        tried = stretches_tried((each.trial for each in self._outcomes), replicas)
        if len(first_tokens_of(tried)) >= simulator.slo.fewest_first_tokens:
            return None
        settings = (Setting(replicas, "first_token", skipped=count) for count in itertools.count(1))
        setting = next(each for each in settings if not self._attempts[replicas, each])
        share = simulator.next_hardest(replicas, "first_token", setting.skipped)
        return attempt_at(simulator, setting, share) if share else None

    def _settle(self, attempt: Attempt) -> None:
        """Runs a trial, and again if it is not as forecast and would decide something."""
        setting, first = attempt.setting, self.run_once(attempt)
        counting = [] if first.trial.void else [first]
        simulator, replicas = self._after(counting)
        decides = first.is_upset or replicas != self._replicas
        if first.trial.void or (decides and not first.agrees):
            counting = self._run_again(attempt, first)
            simulator, replicas = self._after(counting)
        is_the_answers = setting.replicas == self._replicas and setting.multiple == 1
        if not counting and (is_the_answers or self._provenance.replicas):
            raise KVFillError(
                "this client could not keep up with one replica's share, so the trials say nothing "
                "of the server: run kvfill on processor cores of its own"
            )
        self._lessons += [each.lesson for each in counting]
        as_forecast = all(each.trial.as_forecast for each in counting)
        question = self._replicas, setting if setting.multiple == 1 else None
        self._attempts[question] += MOST_ATTEMPTS if as_forecast else 1
        has_failed = counting and not any(each.trial.passed for each in counting)
        if is_the_answers and has_failed and attempt.pool is not None:
            self._least = setting.replicas + 1
            replicas = self._answer_of(simulator)
        elif as_forecast and _is_chance(self._replicas, replicas):
            return
        self.simulator, self._replicas = simulator, replicas

    def _run_again(self, attempt: Attempt, first: TrialOutcome) -> list[TrialOutcome]:
        """Returns those that count: both if they agree, or else the one nearer to the forecast."""
        pair = {-2: first, -1: self.run_once(attempt)}
        pair = {at: each for at, each in pair.items() if not each.trial.void}
        if len(pair) == 2 and not are_alike(*(each.trial for each in pair.values())):
            farther = max(
                pair, key=lambda at: (pair[at].is_upset, not pair[at].agrees, pair[at].error)
            )
            self._void(farther)
            del pair[farther]
        return list(pair.values())

    def _void(self, at: int) -> None:
        outcome = self._outcomes[at]
        self._outcomes[at] = outcome._replace(trial=outcome.trial.model_copy(update={"void": True}))

    def _after(self, outcomes: list[TrialOutcome]) -> tuple[Simulator, int | None]:
        """The simulation and its answer, if these trials count too."""
        lessons = [*self._lessons, *(each.lesson for each in outcomes)]
        simulator = replace(
            self.simulator, model=learned(self._calibration, lessons, self.simulator.slo)
        )
        return simulator, self._answer_of(simulator)

    def _answer_of(self, simulator: Simulator) -> int | None:
        if given := self._provenance.replicas:
            return given if given >= self._least and simulator.holds(given) else None
        return simulator.fewest(self._replicas or simulator.most_replicas, self._least)

    def _result(self, complete: bool) -> SizeResult:
        trials = [each.trial for each in self._outcomes]
        traffic, replicas = self._traffic, self._replicas
        result = SizeResult(
            complete=complete, trials=trials, traffic=traffic.summary, provenance=self._provenance
        )
        caveats = [*self._backend.caveats(), *traffic.caveats]
        if complete:
            result = with_estimates(result, self.simulator, traffic, replicas)
            caveats += checks.of_the_simulation(result, self.simulator, traffic)
        if complete and replicas:
            result = answer_of(result, replicas)
        result = with_first_tokens(result)
        of_trials = [each.caveats for each in self._outcomes]
        return result.with_caveats([*caveats, *checks.of_result(result, of_trials)])

    def _announce(self, message: str, result: SizeResult | None = None) -> None:
        done = len(self._outcomes)
        self._on_progress(Progress(message, done, max(USUAL_TRIALS, done + 1), result))


def _is_chance(before: int | None, after: int | None) -> bool:
    """The least correction routes requests otherwise, and so moves a large answer a little."""
    return bool(before and after and 0 < abs(after - before) < RESOLUTION * before)
