"""Puts a sizing into sentences, which say what was measured and what was estimated."""

from datetime import timedelta

from kvfill.measure.results.layout import figure, listed
from kvfill.measure.sizing.result import (
    Estimates,
    Needed,
    Obstacle,
    PoolEstimate,
    SizeProvenance,
    SizeResult,
    TrafficSummary,
    Trial,
)
from kvfill.text import counted

SCOPE = "This leaves out prefill, the transfer of KV, and spare replicas."
FAILURES = {
    "target": "the target is missed",
    "queue": "the queue grows",
    "preemption": "a full cache preempts requests",
    "refusal": "requests are refused",
}


def traffic_in_words(traffic: TrafficSummary) -> str:
    words = (
        f"The traffic has {counted(traffic.requests, 'request')}, at a mean of "
        f"{traffic.requests_per_s:.3g} a second. If each token took the target's time, up to "
        f"{traffic.peak_requests} would decode at once."
    )
    if traffic.repeats:
        words += " The log ends before a pool is full, so it is sized as if it had gone on before."
    return words


def headlines(result: SizeResult) -> list[str]:
    provenance = result.provenance
    if not result.complete:
        return ["The search is not complete: these are its finished trials."]
    replicas = result.replicas or provenance.replicas
    if not replicas:
        return [f"No number of replicas holds this traffic: {_obstacle(result)}."]
    pool = counted(replicas, "decode replica")
    pool += f" ({counted(replicas * provenance.devices, 'device')})" if provenance.devices else ""
    pool += f" behind a {provenance.router} router" if provenance.router else ""
    target = _as_statistic(f"{provenance.max_tpot_ms:g}", provenance)
    # Release 0.3.0 had no routers, and sized for one window.
    windows = f"{'every' if provenance.router else 'the busiest'} {_stretch(result)}"
    if not result.replicas:
        failures = result.estimates.pool.failures if result.estimates else []
        failures = failures or (result.failing_trial.failures if result.failing_trial else [])
        why = listed([FAILURES[failure] for failure in failures] or ["a trial failed"])
        verb = "does" if replicas == 1 else "do"
        return [f"{pool} {verb} not meet {target} in {windows}: {why}.", SCOPE]
    verb = "meets" if replicas == 1 else "meet"
    return [f"{pool} {verb} {target} in {windows} of the trace.", SCOPE, *_costs(result)]


def measured(result: SizeResult) -> list[str]:
    held, missed, lines = result.holding_trial, result.failing_trial, []
    for trial in filter(None, (held, missed) if result.complete else ()):
        words = f"Measured with {counted(trial.replicas, 'replica')}, in the {_stretch(result)} "
        words += f"from {when(result.traffic, trial.start_s)}: "
        lines.append(words + f"the hardest share {_outcome(trial, result.provenance)}.")
    if result.requests_per_s_per_replica and result.tokens_per_s_per_replica:
        more = f"{result.headroom:.3g} times the" if (result.headroom or 1) > 1 else "this"
        lines.append(
            f"Measured with {more} traffic, which the pool holds: a replica served "
            f"{result.requests_per_s_per_replica:.3g} requests a second "
            f"({figure(result.tokens_per_s_per_replica)} tokens/s)."
        )
    return lines


def estimated(result: SizeResult) -> list[str]:
    estimates, provenance = result.estimates, result.provenance
    if not estimates:
        return []
    lines = [f"Estimated for the whole pool: {_pool(estimates.pool, result)}."]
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
    targets = [f"{count_of(x, estimates)} for {x.max_tpot_ms:g} ms" for x in estimates.by_target]
    if routers:
        lines.append(f"Estimated replicas: {listed(routers)}; {listed(traffic)}.")
        lines.append(f"Estimated replicas by the target: {listed(targets)}.")
    hours = [each.replicas or 0 for each in estimates.by_hour]
    if len(hours) > 1 and min(hours) < max(hours):
        lines.append(
            f"Estimated by the hour: from {min(hours)} to {max(hours)} replicas, and a mean of "
            f"{sum(hours) / len(hours):.3g}."
        )
    return lines


def when(traffic: TrafficSummary, seconds: float) -> str:
    """By the log's own clock, if it has dates."""
    if traffic.began_at is None:
        return f"{seconds:.0f} s"
    moment = traffic.began_at + timedelta(seconds=seconds + 1e-3)
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}".strip()


def statistic_of(provenance: SizeProvenance) -> str:
    name = f"p{provenance.percentile:g}" if provenance.percentile else "mean"
    return f"{name} request TPOT" if provenance.percentile_of == "requests" else name


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.3g}"


def _as_statistic(ms: str, provenance: SizeProvenance) -> str:
    unit = " a token" if provenance.percentile_of == "tokens" else ""
    return f"a {statistic_of(provenance)} of {ms} ms{unit}"


def _time(ms: float, provenance: SizeProvenance) -> str:
    """A near miss is not rounded to the target."""
    target = provenance.max_tpot_ms
    is_near = ms > target and figure(ms) == figure(target)
    return _as_statistic(f"{ms:.6g}" if is_near else figure(ms), provenance)


def _stretch(result: SizeResult) -> str:
    seconds = result.provenance.window if result.provenance.router else result.traffic.window_s
    return "minute" if seconds == 60 else f"{round(seconds, 2):g} s"


def count_of(needed: Needed, estimates: Estimates) -> str:
    return f"over {estimates.most_replicas}" if needed.replicas is None else str(needed.replicas)


def _costs(result: SizeResult) -> list[str]:
    costs = {
        "an hour": result.cost_per_hour,
        "a month": result.cost_per_month,
        "for a million output tokens": result.cost_per_million_tokens,
    }
    known = [f"{money(cost)} {of}" for of, cost in costs.items() if cost]
    full = result.cost_per_million_tokens_at_full_load
    at_full_load = f" At full load a million cost {money(full)}." if full else ""
    return [f"The pool costs {listed(known)}.{at_full_load}"] if known else []


def _outcome(trial: Trial, provenance: SizeProvenance) -> str:
    facts = [f"took {_time(trial.held_ms, provenance)}"] if trial.held_ms else []
    if "queue" in trial.failures and trial.wait_ms:
        facts.append(f"had a request wait {trial.wait_ms.max / 1000:.2g} s")
    if trial.preemptions:
        lost = f" ({trial.preempted_share:.1%} of the time)" if trial.preempted_share else ""
        facts.append(f"had {counted(trial.preemptions, 'preemption')}{lost}")
    if trial.refused_requests:
        facts.append(f"had {counted(trial.refused_requests, 'request')} refused")
    return listed(facts or ["had no second token to time"])


def _pool(pool: PoolEstimate, result: SizeResult) -> str:
    words = f"its worst {_stretch(result)} has {_time(pool.held_ms, result.provenance)}"
    if pool.failures:
        failures = listed([FAILURES[failure] for failure in pool.failures])
        share = f"{pool.failing_share:.0%}" if pool.failing_share >= 0.01 else "under 1%"
        words += f", and in {share} of the windows {failures}"
    return words


def _obstacle(result: SizeResult) -> str:
    obstacle: Obstacle | None = result.obstacle
    if obstacle is None or obstacle.cause == "traffic":
        trial = result.failing_trial
        if trial is None:
            return "no pool that was simulated does"
        share = f"even with {counted(trial.replicas, 'replica')}, the hardest share"
        return f"{share} {_outcome(trial, result.provenance)}"
    at = when(result.traffic, obstacle.start_s)
    alone = (
        f"{obstacle.context:,} tokens, takes {obstacle.ms:.4g} ms a token on a replica of its own"
    )
    if obstacle.cause == "session":
        return (
            f"a session has {obstacle.at_once} requests at once around {at}, and session-hash "
            "sends them all to one replica. Another --router would spread them"
        )
    if obstacle.cause == "every_request":
        return f"even the shortest context, of {alone}"
    return (
        f"the request that arrives at {at}, whose context grows to {alone}, and it makes too many "
        "of its window's tokens"
    )
