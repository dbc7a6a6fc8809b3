"""The statistics and the rule by which `kvfill compare` judges a strategy."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Student's t for a two-sided 95% interval, by degrees of freedom. Between entries the next
# lower one applies, which errs on the wide side.
T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262}
T_95 |= {11: 2.201, 14: 2.145, 19: 2.093, 29: 2.045, 59: 2.001}


@dataclass(frozen=True)
class Change:
    """A relative change against real prefill, with its 95% interval."""

    estimate: float
    low: float
    high: float
    measurable: bool

    @classmethod
    def between(cls, real: Sequence[float], filled: Sequence[float]) -> "Change":
        """Each repeat is paired with the real prefill beside it, which cancels slow drift."""
        ratios = [math.log(b / a) for a, b in zip(real, filled, strict=True)]
        t = T_95[max(degrees for degrees in T_95 if degrees < len(ratios))]
        mean = statistics.fmean(ratios)
        margin = t * statistics.stdev(ratios) / math.sqrt(len(ratios))
        low, high = math.expm1(mean - margin), math.expm1(mean + margin)
        return cls(math.expm1(mean), low, high, not low <= 0 <= high)


@dataclass(frozen=True)
class Outcome:
    ttft_ms: float
    tpot_ms: float
    step_ms: float
    tpot_change: Change | None
    step_change: Change | None
    token_agreement: float
    accepted_tokens: int | None
    drafted_tokens: int | None
    distinct_experts: float | None
    non_finite_logits: int | None
    prefilled_tokens: int
    preemptions: int
    fidelity: str | None


def is_within(outcome: Outcome, real: Outcome, tolerance: float) -> bool:
    """Whether its speed, and what is known to drive speed, are all close to real prefill's."""
    if outcome.tpot_change is None or outcome.non_finite_logits or outcome.prefilled_tokens:
        return False
    drivers = (
        (outcome.accepted_tokens, real.accepted_tokens),
        (outcome.distinct_experts, real.distinct_experts),
    )
    return abs(outcome.tpot_change.estimate) <= tolerance and all(
        abs(ours - theirs) <= tolerance * theirs
        for ours, theirs in drivers
        if ours is not None and theirs is not None
    )


def cheapest_within(outcomes: Mapping[str, Outcome], real: Outcome, tolerance: float) -> str | None:
    """A strategy that needs no recording is cheaper; after that, the quicker first token."""
    return min(
        (name for name, outcome in outcomes.items() if is_within(outcome, real, tolerance)),
        key=lambda name: (outcomes[name].fidelity != "synthetic", outcomes[name].ttft_ms),
        default=None,
    )
