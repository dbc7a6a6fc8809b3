"""The rule by which a comparison judges a strategy."""

from collections.abc import Mapping

from kvfill.measure.results import Outcome


def is_within(outcome: Outcome, real: Outcome, tolerance: float) -> bool:
    """Whether its speed, and what is known to drive speed, are all close to real prefill's."""
    if outcome.tpot_change is None or outcome.non_finite_logits or outcome.prefilled_tokens:
        return False
    if outcome.agrees_with_prefill is False:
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
