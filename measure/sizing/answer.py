"""What a number of replicas comes to: devices, the rates that were measured, and cost."""

from kvfill.measure.sizing.result import SizeResult, Trial

HOURS_A_MONTH = 730


def answer_of(result: SizeResult, replicas: int) -> SizeResult:
    provenance, counted = result.provenance, [trial for trial in result.trials if not trial.void]
    passed = [trial for trial in counted if trial.passed and trial.replicas == replicas]
    figures: dict[str, float | None] = {"replicas": replicas}
    fullest = max(passed, key=lambda t: (t.traffic_multiple, t.tokens_per_s), default=None)
    if fullest and fullest.tokens_per_s:
        harder = [_load(t) for t in counted if not t.passed and _load(t) > _load(fullest)]
        rate = fullest.requests_per_s or 0
        figures |= {
            "headroom": fullest.traffic_multiple,
            "requests_per_s_per_replica": rate,
            "requests_per_s_that_failed": rate * min(harder) / _load(fullest) if harder else None,
            "tokens_per_s_per_replica": fullest.tokens_per_s,
        }
    if provenance.devices:
        figures["devices"] = replicas * provenance.devices
    if provenance.devices and provenance.price_per_gpu_hour:
        an_hour = provenance.devices * provenance.price_per_gpu_hour  # of one replica
        a_million_seconds = an_hour / 3600 * 1e6
        tokens_per_s = figures.get("tokens_per_s_per_replica")
        figures |= {
            "cost_per_hour": replicas * an_hour,
            "cost_per_month": replicas * an_hour * HOURS_A_MONTH,
            "cost_per_million_tokens": replicas * a_million_seconds / result.traffic.tokens_per_s,
            # A given pool was not tried at full load.
            "cost_per_million_tokens_at_full_load": a_million_seconds / tokens_per_s
            if tokens_per_s and not provenance.replicas
            else None,
        }
    return result.model_copy(update=figures)


def _load(trial: Trial) -> float:
    """The share of the traffic that one replica got."""
    return trial.traffic_multiple / trial.replicas
