"""Finds the caveats of a sizing."""

from collections.abc import Iterator, Sequence

from kvfill.measure.caveats import Caveat, of_places
from kvfill.measure.engines.checks import Decoded, of_decoding
from kvfill.measure.results.intervals import steps_for
from kvfill.measure.results.models import Target
from kvfill.measure.sizing.caveats import SizeKind
from kvfill.measure.sizing.result import SizeResult, Trial
from kvfill.text import counted

# The client is behind its schedule when 1% of the requests go out later than this and two tokens.
LATE_MS = 50
# A time that is this near to the target could fall on its other side in another run.
CLOSE = 0.05
COSTLY_FILL = 0.05
# Trials of one share whose means differ by more than this are no longer taken for the same.
UNSTEADY = 0.15


def of_trial(
    trial: Trial, target: Target, drift: float | None, of_the_server: Sequence[Caveat]
) -> Iterator[Caveat]:
    """Their words follow "In trial 2, "."""
    yield from of_the_server
    if (lag := trial.send_lag_ms) and lag.p99 > max(LATE_MS, 2 * target.ms):
        yield SizeKind.BEHIND_SCHEDULE(late=lag.p99, latest=lag.max)
    if drift:
        yield SizeKind.MISJUDGED_START(off=abs(drift), side="few" if drift > 0 else "many")
    if (trial.fill_share or 0) > COSTLY_FILL:
        yield SizeKind.COSTLY_FILL(share=trial.fill_share)
    if target.percentile and trial.timed_steps < (needed := steps_for(target.percentile)):
        yield SizeKind.SHORT_WINDOW(
            steps=trial.timed_steps, percentile=target.percentile, needed=needed
        )


def of_result(result: SizeResult, of_trials: Sequence[Sequence[Caveat]]) -> Iterator[Caveat]:
    numbered = [(n, trial) for n, trial in enumerate(result.trials, 1) if not trial.void]
    found = [(n, caveat) for n, _ in numbered for caveat in of_trials[n - 1]]
    yield from of_places(found, _named, "In")
    if result.replicas:
        yield from _of_the_margin(result)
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


def _of_the_margin(result: SizeResult) -> Iterator[Caveat]:
    held, missed, target = result.holding_trial, result.failing_trial, result.provenance.max_tpot_ms
    if missed and any(t.passed and t.replicas <= missed.replicas for t in result.plain_trials):
        yield SizeKind.TRIALS_DISAGREE(replicas=counted(missed.replicas, "replica"))
        return
    alike = [trial for trial in result.plain_trials if trial.replicas == result.replicas]
    means = [trial.tpot_ms_mean for trial in alike if trial.tpot_ms_mean]
    if means and max(means) > (1 + UNSTEADY) * min(means):
        yield SizeKind.UNSTEADY_TRIALS(quickest=min(means), slowest=max(means))
    deciding = [held if result.headroom == 1 else None]
    deciding += [missed if missed and missed.failures == ["target"] else None]
    for trial in filter(None, deciding):
        if trial.held_ms and abs(trial.held_ms / target - 1) < CLOSE:
            replicas = counted(trial.replicas, "replica")
            yield SizeKind.CLOSE_CALL(replicas=replicas, ms=trial.held_ms, target=target)


def _named(numbers: Sequence[int]) -> str:
    return f"trial{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
