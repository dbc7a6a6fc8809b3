"""What the trials come to: replicas, devices and cost."""

from collections.abc import Sequence

from kvfill.measure.sizing.result import SizeProvenance, SizeResult, TrafficSummary, Trial
from kvfill.measure.sizing.search import Outcomes, Setting, answer


def outcomes_of(trials: Sequence[Trial]) -> Outcomes:
    return [(Setting(t.replicas, t.traffic_multiple), t.passed) for t in trials if not t.void]


def result_of(
    trials: Sequence[Trial], traffic: TrafficSummary, provenance: SizeProvenance, complete: bool
) -> SizeResult:
    result = SizeResult(
        complete=complete, trials=list(trials), traffic=traffic, provenance=provenance
    )
    outcomes = outcomes_of(trials)
    if (replicas := answer(outcomes)) is None:
        return result
    # As shares of the window's traffic, which one replica got.
    failed = [each.multiple / each.replicas for each, passed in outcomes if not passed]
    too_much = min((share for share in failed if share > 1 / replicas), default=None)
    headroom = max(
        each.multiple
        for each, passed in outcomes
        if passed and each.replicas == replicas and each.multiple / replicas < (too_much or 1e9)
    )
    held, rate = headroom / replicas, traffic.window_requests_per_s
    figures: dict[str, float | None] = {
        "replicas": replicas,
        "headroom": headroom,
        "requests_per_s_per_replica": rate * held,
        "requests_per_s_that_failed": too_much and rate * too_much,
        "tokens_per_s_per_replica": traffic.window_tokens_per_s * held,
    }
    if devices := provenance.devices:
        figures["devices"] = replicas * devices
    if devices and provenance.price_per_gpu_hour:
        # What a million seconds of one replica cost, which is a million tokens at one a second.
        cost = devices * provenance.price_per_gpu_hour / 3600 * 1e6
        figures["cost_per_million_tokens"] = cost * replicas / traffic.tokens_per_s
        # A window of long contexts may have fewer tokens than the mean, which is held too.
        most_tokens_per_s = max(traffic.window_tokens_per_s, traffic.tokens_per_s) * held
        figures["cost_per_million_tokens_at_full_load"] = cost / most_tokens_per_s
    return result.model_copy(update=figures)
