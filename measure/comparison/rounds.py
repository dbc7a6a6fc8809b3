"""Runs one batch with a real prefill and with each strategy, in turns."""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from kvfill.errors import KVFillError
from kvfill.measure.backend import Backend, Run, largest_passing
from kvfill.measure.caveats import Caveat
from kvfill.measure.comparison.caveats import ComparisonKind
from kvfill.measure.comparison.config import CompareConfig
from kvfill.measure.comparison.probes import Probed, run_probed
from kvfill.measure.comparison.result import CompareProvenance, CompareResult, Outcome
from kvfill.measure.comparison.verdict import Judge, cheapest_within
from kvfill.measure.config_types import StrategyChoice
from kvfill.measure.engines.caveats import EngineKind
from kvfill.measure.engines.checks import forcing_caveats
from kvfill.measure.engines.local.engine import InProcessEngine
from kvfill.measure.engines.warm_up import warm_run
from kvfill.measure.fills.exactness import ExactnessCheck, exactness_caveats
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.intervals import paired_change
from kvfill.measure.results.timer import Timing, first_token_ms, pooled, time_run
from kvfill.plugins.discovery import PREFILL

# Unless it is told how many, a comparison adds rounds while a verdict is open, up to these.
MOST_ROUNDS, MOST_SECONDS = 30, 120


def require_room(backend: Backend, lengths: Sequence[int], output_len: int) -> None:
    workload = Workload(backend.info, output_len, backend.info.max_model_len)

    def limit_at(count: int) -> str | None:
        return backend.exceeded_limit(workload.shape(Counter(lengths[:count])))

    if limit := limit_at(len(lengths)):
        largest = largest_passing(lambda count: not limit_at(count), len(lengths))
        advice = f"--count {largest} would fit" if largest else "--context cuts prompts"
        raise KVFillError(f"{len(lengths)} prompts decoding together exceed {limit}; {advice}")


class Comparison:
    def __init__(
        self,
        engine: InProcessEngine,
        choices: Mapping[str, StrategyChoice],
        prompts: Sequence[list[int]],
        config: CompareConfig,
        provenance: CompareProvenance,
        tails: Mapping[str, int | None],
    ) -> None:
        self._tails = tails
        self._engine = engine
        self._choices = {PREFILL: PREFILL, **choices}
        self._filled = list(choices)
        self._prompts = prompts
        # The same for all, so that every run has the same stretch of output where it can.
        workload = Workload(engine.info, config.output_len, engine.info.max_model_len)
        self._output_len = workload.shape(Counter(map(len, prompts))).output_len
        self._config = config
        self._provenance = provenance
        self._speculative = engine.info.num_speculative_tokens > 0
        self._probed: dict[str, Probed] = {}
        self._agrees: dict[str, bool | None] = {}
        self._runs: dict[str, list[Run]] = {name: [] for name in self._choices}
        self._timings: dict[str, list[Timing]] = {name: [] for name in self._choices}

    def run(self, on_progress: OnProgress) -> CompareResult:
        """An untimed round collects the outputs. Timed rounds follow."""
        names, repeats = list(self._choices), self._config.repeats
        done, began = 0, time.monotonic()
        for repeat in itertools.count():
            total = len(names) * (repeats + 1)
            # Each round starts with another strategy, so that no place in the order is favoured.
            first = repeat % len(names)
            for name in names[first:] + names[:first]:
                task = f"run {repeat}/{repeats}" if repeat else "outputs"
                on_progress(Progress(f"{name}, {task}", done, total))
                self._engine.set_strategy(self._choices[name])
                self._engine.wipe_cache()  # No run may see another's.
                self._engine.uncached_prompt_tokens = self._tails.get(name)
                prompts = self._prompts
                if repeat:
                    self._time(name, prompts)
                else:
                    self._probed[name] = run_probed(self._engine, prompts, self._output_len)
                done += 1
            if not repeat:
                self._check_exactness()
            if repeat < 2:  # An interval needs two rounds.
                continue
            result = self._result(repeat)
            if repeat == repeats and not self._needs_more(result, time.monotonic() - began):
                break
            repeats = max(repeats, repeat + 1)
            unfinished = result.model_copy(update={"complete": False})
            on_progress(Progress(f"Round {repeat}", done, total, unfinished))
        on_progress(Progress("Compared", done, total, result))
        return result

    def _needs_more(self, result: CompareResult, seconds: float) -> bool:
        if "repeats" in self._config.model_fields_set:
            return False
        is_open = any(run.verdict == "not_enough_rounds" for run in result.runs.values())
        return is_open and result.provenance.repeats < MOST_ROUNDS and seconds < MOST_SECONDS

    def _check_exactness(self) -> None:
        exact = [name for name in self._filled if self._probed[name].run.fidelities == {"exact"}]
        if exact:
            check = ExactnessCheck(self._engine, self._prompts)
            self._agrees = {name: check.agrees(self._choices[name]) for name in exact}

    def _time(self, name: str, prompts: Sequence[list[int]]) -> None:
        # A real prefill brings a GPU to its power limit, and a fill would find it rested.
        run = warm_run(self._engine, prompts, self._output_len)
        if (timing := time_run(run)) is None:
            raise KVFillError(
                f"with {name}, the prompts never decoded together: raise --output-len or "
                "lower --count"
            )
        self._runs[name].append(run)
        self._timings[name].append(timing)

    def _result(self, rounds: int) -> CompareResult:
        tolerance = self._config.tolerance / 100
        real = self._outcome(PREFILL)
        expert_parallel = bool(self._provenance.expert_parallel)
        judge = Judge(real, tolerance, self._engine.info.is_moe, expert_parallel)
        filled = {name: judge.judged(self._against(name, real)) for name in self._filled}
        result = CompareResult(
            complete=True,
            runs={PREFILL: real, **filled},
            recommended=cheapest_within(filled),
            tolerance=tolerance,
            provenance=self._provenance.model_copy(update={"repeats": rounds}),
        )
        return result.with_caveats([*self._engine.caveats(), *self._caveats(real, filled)])

    def _caveats(self, real: Outcome, filled: Mapping[str, Outcome]) -> Iterator[Caveat]:
        if self._provenance.has_experts and real.distinct_experts is None:
            yield ComparisonKind.EXPERTS_UNCOUNTED()
        if real.non_finite_logits is None:
            yield ComparisonKind.LOGITS_UNCHECKED()
        for name, outcome in filled.items():
            if outcome.prefilled_tokens:
                yield EngineKind.PREFILLED(name=name, tokens=outcome.prefilled_tokens)
            if outcome.fidelity == "exact":
                yield from exactness_caveats(name, outcome.agrees_with_prefill)
        if any(outcome.preemptions for outcome in (real, *filled.values())):
            yield EngineKind.PREEMPTED(name="At this --count", preemptions="preemptions")
        of_runs = (caveat for runs in self._runs.values() for run in runs for caveat in run.caveats)
        for caveat in of_runs:
            yield Caveat(kind=caveat.kind, message=f"At this --count, {caveat.message}.")
        yield from forcing_caveats(self._provenance)

    def _against(self, name: str, real: Outcome) -> Outcome:
        outcome = self._outcome(name)
        changes = {
            "tpot_change": paired_change(real.repeat_tpot_ms, outcome.repeat_tpot_ms),
            "step_change": paired_change(self._steps_ms(PREFILL), self._steps_ms(name)),
        }
        return outcome.model_copy(update=changes)

    def _steps_ms(self, name: str) -> list[float]:
        return [timing.step_ms_median for timing in self._timings[name]]

    def _outcome(self, name: str) -> Outcome:
        runs, timings, probed = self._runs[name], self._timings[name], self._probed[name]
        outputs, speculative = probed.run, self._speculative
        tpots = [timing.tpot_ms(speculative) for timing in timings]
        same = [
            ours == theirs
            for pair in zip(outputs.token_ids, self._probed[PREFILL].run.token_ids, strict=True)
            for ours, theirs in zip(*pair, strict=True)
        ]
        return Outcome(
            ttft_ms=statistics.median(float(first_token_ms(run.timeline).mean()) for run in runs),
            tpot_ms=statistics.median(tpots),
            step_ms=statistics.median(self._steps_ms(name)),
            tpot_change=None,
            step_change=None,
            token_agreement=statistics.fmean(same),
            accepted_tokens=sum(step.accepted for step in outputs.drafts) if speculative else None,
            drafted_tokens=sum(step.drafted for step in outputs.drafts) if speculative else None,
            distinct_experts=probed.distinct_experts,
            non_finite_logits=probed.non_finite_logits,
            prefilled_tokens=outputs.prefilled_tokens,
            preemptions=max(run.preemptions for run in (outputs, *runs)),
            fidelity="+".join(sorted(outputs.fidelities)) or None,
            tpot_ms_median=statistics.median(timing.tpot_ms_median for timing in timings),
            tpot_ms_mean=statistics.median(timing.tpot_ms_mean for timing in timings),
            repeat_tpot_ms=tpots,
            device_step_ms=pooled(timings).device_step_ms,
            acceptance_length=pooled(timings).acceptance_length if speculative else None,
            agrees_with_prefill=self._agrees.get(name),
            hottest_expert_load=probed.hottest_expert_load,
            uncached_prompt_tokens=self._tails.get(name),
        )
