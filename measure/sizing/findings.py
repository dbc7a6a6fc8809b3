"""Puts into sentences what a sizing measured, and what it estimated."""

from kvfill.measure.results.layout import figure, listed
from kvfill.measure.sizing.result import (
    Limit,
    PoolEstimate,
    SizeResult,
)
from kvfill.measure.sizing.words import (
    FAILURES,
    count_of,
    measures_of,
    target_of,
    times_of,
    when,
    window_of,
)
from kvfill.text import counted

LIMITS: dict[Limit, str] = {
    "time": "the target for each token",
    "first_token": "the target for the first token",
    "cache": "the size of the KV cache",
    "slots": "the number of requests that a replica takes",
}


def findings(result: SizeResult) -> list[str]:
    if not result.pools:
        return [*_measured(result), *_estimated(result)]
    return [
        f"{role.capitalize()} pool. {line}"
        for role, pool in result.pools.items()
        for line in findings(pool)
    ]


def _measured(result: SizeResult) -> list[str]:
    held, missed, lines = result.holding_trial, result.failing_trial, []
    for trial in filter(None, (held, missed) if result.complete else ()):
        words = f"Measured with {counted(trial.replicas, 'replica')}, in the {window_of(result)} "
        words += f"from {when(result.traffic, trial.start_s)}: "
        words += f"the hardest share {measures_of(trial, result.provenance)}."
        if trial.replicas > 1 and result.provenance.router:
            words += f" With that, the pool as a whole {'holds' if trial.passed else 'fails'}."
        lines.append(words)
    if result.ttft_ms and result.complete:
        ms, hits = result.ttft_ms, result.prefix_hit_rate
        lines.append(
            f"Measured over {counted(result.timed_first_tokens or 0, 'request')} of the hardest "
            f"shares: the first token took a median of {figure(ms.p50)} ms and at most "
            f"{figure(ms.max)}{'' if hits is None else f', with {hits:.0%} of prefix hits'}."
        )
    if result.requests_per_s_per_replica:
        tokens = result.tokens_per_s_per_replica
        more = f"{result.headroom:.3g} times the" if (result.headroom or 1) > 1 else "this"
        lines.append(
            f"Measured with {more} traffic, which the pool holds: a replica served "
            f"{result.requests_per_s_per_replica:.3g} requests a second"
            f"{f' ({figure(tokens)} tokens/s)' if tokens else ''}."
        )
    if result.decided_by and (result.replicas or 0) > 1 and not result.provenance.replicas:
        lines.append(f"What decides the number of replicas is {LIMITS[result.decided_by]}.")
    return lines


def _estimated(result: SizeResult) -> list[str]:
    estimates, provenance = result.estimates, result.provenance
    if not estimates:
        return []
    lines = [f"Estimated for the whole pool: {_pool(estimates.pool, result)}."]
    if hits := estimates.pool.prefix_hit_rate:
        lines[0] += (
            f" Over the whole trace, its prefix caches have {hits:.0%} of the prompt tokens."
        )
    if estimates.one_replica_down:
        lines.append(
            f"Estimated with one replica down: {_pool(estimates.one_replica_down, result)}."
        )
    routers = [
        f"{count_of(x, estimates)} with {x.router}"
        for x in estimates.by_router
        if x.router != provenance.router
    ]
    traffic = [
        f"{count_of(x, estimates)} for {x.traffic_multiple:g} times the traffic"
        for x in estimates.by_traffic
    ]
    by_target = [f"{count_of(x, estimates)} for {target_of(x)}" for x in estimates.by_target]
    if routers:
        lines.append(f"Estimated replicas: {listed(routers)}; {listed(traffic)}.")
        lines.append(f"Estimated replicas by the target: {'; '.join(by_target)}.")
    hours = [each.replicas or 0 for each in estimates.by_hour]
    if len(hours) > 1 and min(hours) < max(hours):
        lines.append(
            f"Estimated by the hour: from {min(hours)} to {max(hours)} replicas, and a mean of "
            f"{sum(hours) / len(hours):.3g}."
        )
    return lines


def _pool(pool: PoolEstimate, result: SizeResult) -> str:
    words = f"its worst {window_of(result)} has "
    words += listed(times_of(pool, result.provenance) or ["no token to time"])
    if pool.failures:
        failures = listed([FAILURES[failure] for failure in pool.failures])
        share = f"{pool.failing_share:.0%}" if pool.failing_share >= 0.01 else "under 1%"
        words += f", and in {share} of the windows {failures}"
    return words
