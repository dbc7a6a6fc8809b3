"""Finds the caveats of a sizing."""

import math
from collections.abc import Iterator, Sequence

from kvfill.measure.caveats import Caveat, of_places
from kvfill.measure.engines.checks import Decoded, of_decoding
from kvfill.measure.results.intervals import steps_for
from kvfill.measure.sizing.caveats import SizeKind
from kvfill.measure.sizing.headlines import slow_prompts
from kvfill.measure.sizing.result import SizeProvenance, SizeResult, Trial
from kvfill.measure.sizing.search import Simulator
from kvfill.measure.sizing.traffic import Traffic
from kvfill.measure.sizing.words import first_statistic_of
from kvfill.text import counted

COSTLY_FILL = 0.05
# Two shares of prefix hits differ if they are this far apart.
HIT_RATES_APART = 0.1


def of_the_simulation(
    result: SizeResult, simulator: Simulator, traffic: Traffic
) -> Iterator[Caveat]:
    prefill, estimates = simulator.model.prefill, result.estimates
    if not estimates:
        return
    replicas, start = estimates.pool.replicas, result.traffic.window_start_s
    if not result.provenance.replicas:
        busiest = simulator.busiest_parts(replicas)
        if failing := [more for more in (replicas + 1, replicas + 2) if not busiest.holds(more)]:
            yield SizeKind.LUCKY_POOL(more=failing[0], replicas=replicas)
    if prefill and simulator.model.limits.shares_prefixes and not len(traffic.prefixes):
        yield SizeKind.NO_PREFIXES()
    if result.slow_prompts:
        yield SizeKind.SLOW_PROMPTS(which=slow_prompts(result))
    if not (prefill and estimates.pool.prefix_hit_rate):
        return
    if not prefill.rules.has_only_full_attention:
        yield SizeKind.HYBRID_CACHE()
    if replicas > 1 and not traffic.has_a_past and start < traffic.start + traffic.window:
        stop, prefills = start + traffic.window, simulator.prefills(replicas)
        cold, warm = prefills.hit_rate(start, stop), prefills.hit_rate(stop)
        if warm > cold + HIT_RATES_APART:
            yield SizeKind.COLD_START(cold=cold, warm=warm)


def of_result(result: SizeResult, of_the_server: Sequence[Sequence[Caveat]]) -> Iterator[Caveat]:
    """`of_the_server` has those of each trial."""
    every = list(enumerate(result.trials, 1))
    numbered = [(number, trial) for number, trial in every if not trial.void]
    found = [(number, caveat) for number, _ in numbered for caveat in of_the_server[number - 1]]
    found += [(n, each) for n, trial in every for each in _of_trial(trial, result.provenance)]
    yield from of_places(found, _named, "In")
    answering = [each for each in result.plain_trials if each.replicas == result.replicas]
    if answering and not (result.provenance.replicas or any(t.as_forecast for t in answering)):
        last = answering[-1]
        pairs = (last.held_ms, last.forecast_ms), (last.held_ttft_ms, last.forecast_ttft_ms)
        ms, forecast = max(pairs, key=lambda pair: abs(math.log((pair[0] or 1) / (pair[1] or 1))))
        what = "a token" if ms == last.held_ms else "the first token"
        yield SizeKind.UNSTEADY_TRIALS(ms=ms or 0, what=what, forecast=forecast or 0)
    provenance, count = result.provenance, result.timed_first_tokens or 0
    needed = steps_for(provenance.percentile) if provenance.percentile else 1
    if result.replicas and provenance.max_ttft_ms and count < needed:
        timed, statistic = counted(count, "first token"), first_statistic_of(provenance)
        yield SizeKind.FEW_FIRST_TOKENS(first_tokens=timed, statistic=statistic, needed=needed)
    decoded = [
        Decoded(
            number,
            trial.peak_requests,
            trial.tpot_ms_mean,
            trial.engine_step_ms,
            trial.acceptance_length,
            trial.fidelity,
            trial.prefilled_tokens if trial.role == "decode" else 0,
        )
        for number, trial in numbered
    ]
    yield from of_decoding(decoded, result.provenance, _named)


def _of_trial(trial: Trial, provenance: SizeProvenance) -> Iterator[Caveat]:
    """Their words follow "In trial 2, "."""
    if trial.client_was_slow and trial.send_lag_ms:
        yield SizeKind.BEHIND_SCHEDULE(late=trial.send_lag_ms.p99)
    if trial.void:
        return
    if (trial.fill_share or 0) > COSTLY_FILL:
        yield SizeKind.COSTLY_FILL(share=trial.fill_share)
    hits, forecast = trial.prefix_hit_rate, trial.forecast_hit_rate
    if hits is not None and forecast is not None and abs(hits - forecast) > HIT_RATES_APART:
        yield SizeKind.OTHER_HIT_RATE(measured=hits, forecast=forecast)
    percentile = provenance.percentile
    if (
        percentile
        and trial.limit != "first_token"
        and provenance.percentile_of == "tokens"
        and trial.timed_steps < steps_for(percentile)
    ):
        needed = steps_for(percentile)
        yield SizeKind.SHORT_WINDOW(steps=trial.timed_steps, percentile=percentile, needed=needed)


def _named(numbers: Sequence[int]) -> str:
    return f"trial{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
