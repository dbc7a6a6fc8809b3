"""Finds the caveats of a sizing."""

from collections.abc import Iterator, Sequence

from kvfill.measure.caveats import Caveat, of_places
from kvfill.measure.engines.checks import Decoded, of_decoding
from kvfill.measure.results.intervals import steps_for
from kvfill.measure.sizing.caveats import SizeKind
from kvfill.measure.sizing.result import SizeProvenance, SizeResult, Trial

COSTLY_FILL = 0.05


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
        yield SizeKind.UNSTEADY_TRIALS(ms=last.held_ms or 0, forecast=last.forecast_ms or 0)
    decoded = [
        Decoded(
            number,
            trial.peak_requests,
            trial.tpot_ms_mean,
            trial.engine_step_ms,
            trial.acceptance_length,
            trial.fidelity,
            trial.prefilled_tokens,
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
    percentile = provenance.percentile
    if (
        percentile
        and provenance.percentile_of == "tokens"
        and trial.timed_steps < steps_for(percentile)
    ):
        needed = steps_for(percentile)
        yield SizeKind.SHORT_WINDOW(steps=trial.timed_steps, percentile=percentile, needed=needed)


def _named(numbers: Sequence[int]) -> str:
    return f"trial{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
