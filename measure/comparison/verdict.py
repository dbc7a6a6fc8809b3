"""The rule by which a comparison judges a strategy, and what it tells the user."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kvfill.measure.comparison.result import Outcome, Verdict
from kvfill.measure.results.models import Change

# A strategy's verdict is the first of these that one of its findings has.
GRAVEST_FIRST: tuple[Verdict, ...] = ("differs", "unchecked", "not_enough_rounds", "within")
# What a fill costs to set up: nothing, a few short passages, or a real prefill of every prompt.
SET_UP_COSTS = {"synthetic": 0, "stitched": 1, "tiled": 1}


class Finding(NamedTuple):
    verdict: Verdict
    words: str


@dataclass(frozen=True)
class Judge:
    real: Outcome
    tolerance: float
    is_moe: bool = False
    expert_parallel: bool = False

    def judged(self, outcome: Outcome) -> Outcome:
        findings = [*self._of_faults(outcome), *self._of_drivers(outcome), self._of_time(outcome)]
        verdict = min((finding.verdict for finding in findings), key=GRAVEST_FIRST.index)
        findings.sort(key=lambda finding: GRAVEST_FIRST.index(finding.verdict))
        return outcome.model_copy(
            update={
                "verdict": verdict,
                "findings": [finding.words for finding in findings],
                "within_tolerance": {"within": True, "differs": False}.get(verdict),
            }
        )

    def _of_faults(self, outcome: Outcome) -> Iterator[Finding]:
        if outcome.agrees_with_prefill is False:
            yield Finding("differs", "its logprobs are not a real prefill's")
        if outcome.non_finite_logits:
            yield Finding("differs", f"{outcome.non_finite_logits} rows of logits are not finite")
        if outcome.prefilled_tokens:
            yield Finding("differs", f"{outcome.prefilled_tokens} tokens were really prefilled")
        if self.is_moe and None in (outcome.distinct_experts, self.real.distinct_experts):
            yield Finding("unchecked", "its experts could not be counted")

    def _of_drivers(self, outcome: Outcome) -> Iterator[Finding]:
        """Counts, which do not change from round to round."""
        real = self.real
        for name, ours, theirs, decides in (
            ("experts a step", outcome.distinct_experts, real.distinct_experts, True),
            # Only where experts are spread over devices does a step wait for the busiest.
            (
                "hottest expert's load",
                outcome.hottest_expert_load,
                real.hottest_expert_load,
                self.expert_parallel,
            ),
            ("acceptance length", outcome.acceptance_length, real.acceptance_length, True),
        ):
            if ours is not None and theirs and abs(change := ours / theirs - 1) > self.tolerance:
                size = f"{abs(change):.0%} {'higher' if change > 0 else 'lower'}"
                words = f"{name} {size} ({ours:.3g} against {theirs:.3g})"
                if decides:
                    yield Finding("differs", words)
                else:
                    yield Finding("within", f"{words}, which matters under expert parallel")

    def _of_time(self, outcome: Outcome) -> Finding:
        change = outcome.tpot_change
        assert change is not None, "only the real prefill has none"
        interval = f"({change.low:+.1%} to {change.high:+.1%})"
        size = f"{abs(change.estimate):.1%} too {'slow' if change.estimate > 0 else 'fast'}"
        words = f"decode {size if change.measurable else 'not measurably different'} {interval}"
        if change.measurable and abs(change.estimate) > self.tolerance:
            return Finding("differs", words)
        # An exact replay runs the same computation, so noise in its timing says nothing against it.
        is_same = outcome.agrees_with_prefill and not change.measurable
        if is_same or -self.tolerance <= change.low <= change.high <= self.tolerance:
            return Finding("within", words)
        rounds = self._rounds_needed(change, len(outcome.repeat_tpot_ms))
        return Finding("not_enough_rounds", f"{words}; try --repeats {rounds}")

    def _rounds_needed(self, change: Change, rounds: int) -> int:
        """For an interval as wide as the tolerance. It narrows with the root of their number."""
        narrowing = (change.high - change.low) / self.tolerance
        return min(max(2 * rounds, math.ceil(rounds * narrowing**2)), 10 * rounds)


def cheapest_within(outcomes: Mapping[str, Outcome]) -> str | None:
    """Of judged outcomes. Among those that cost the same to set up, the quicker first token."""

    def cost(name: str) -> tuple[int, float]:
        return SET_UP_COSTS.get(outcomes[name].fidelity or "", 2), outcomes[name].ttft_ms

    return min(
        (name for name in outcomes if outcomes[name].within_tolerance), key=cost, default=None
    )
