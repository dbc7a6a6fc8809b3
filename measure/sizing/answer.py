"""What a number of replicas comes to: devices, the figures that were measured, and cost."""

import numpy as np

from kvfill.measure.sizing.figures import spread_of
from kvfill.measure.sizing.result import SizeResult, Trial, first_tokens_of

HOURS_A_MONTH = 730


def answer_of(result: SizeResult, replicas: int) -> SizeResult:
    provenance, counted = result.provenance, [trial for trial in result.trials if not trial.void]
    passed = [trial for trial in counted if trial.passed and trial.replicas == replicas]
    figures: dict[str, float | None] = {"replicas": replicas}
    fullest = max(
        passed, key=lambda t: (t.traffic_multiple, t.tokens_per_s, t.requests_per_s), default=None
    )
    if fullest and (rate := fullest.requests_per_s):
        harder = [_load(t) for t in counted if not t.passed and _load(t) > _load(fullest)]
        figures |= {
            "headroom": fullest.traffic_multiple,
            "requests_per_s_per_replica": rate,
            "requests_per_s_that_failed": rate * min(harder) / _load(fullest) if harder else None,
            "tokens_per_s_per_replica": fullest.tokens_per_s or None,
        }
    figures["devices"] = provenance.devices and replicas * provenance.devices
    an_hour = (provenance.devices or 0) * (provenance.price_per_gpu_hour or 0)  # of one replica
    tokens_per_s = figures.get("tokens_per_s_per_replica")
    if an_hour and tokens_per_s and not provenance.replicas:  # A given pool was not tried so.
        figures["cost_per_million_tokens_at_full_load"] = an_hour / 3600 * 1e6 / tokens_per_s
    return with_costs(result.model_copy(update=figures), replicas * an_hour)


def with_costs(result: SizeResult, an_hour: float | None) -> SizeResult:
    if not an_hour:
        return result
    figures = {"cost_per_hour": an_hour, "cost_per_month": an_hour * HOURS_A_MONTH}
    if result.provenance.role != "prefill":
        figures["cost_per_million_tokens"] = an_hour / 3600 * 1e6 / result.traffic.tokens_per_s
    return result.model_copy(update=figures)


def with_first_tokens(result: SizeResult) -> SizeResult:
    trials = result.first_token_trials
    if not trials:
        return result
    times = first_tokens_of(trials)
    rates = [(t.prefix_hit_rate, t.requests) for t in trials if t.prefix_hit_rate is not None]
    rate = sum(its * count for its, count in rates) / max(1, sum(count for _, count in rates))
    figures = {"ttft_ms": spread_of(np.array(times)), "timed_first_tokens": len(times)}
    return result.model_copy(update=figures | {"prefix_hit_rate": rate if rates else None})


def _load(trial: Trial) -> float:
    """The share of the traffic that one replica got."""
    return trial.traffic_multiple / trial.replicas
