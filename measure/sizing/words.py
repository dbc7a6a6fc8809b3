"""Puts a sizing into sentences, which say what was measured and what was estimated."""

import re
from datetime import timedelta

from kvfill.measure.results.layout import figure, listed
from kvfill.measure.sizing.result import (
    Estimates,
    Limit,
    Needed,
    Obstacle,
    PoolEstimate,
    Role,
    SizeProvenance,
    SizeResult,
    TrafficSummary,
    Trial,
)
from kvfill.text import counted

LEFT_OUT: dict[Role, str] = {
    "decode": "prefill, the transfer of KV, and spare replicas",
    "prefill": "decoding, the transfer of KV, and spare replicas",
    "both": "spare replicas",
    "split": "the transfer of KV between the pools, and spare replicas",
}
FAILURES = {
    "target": "the target for a token is missed",
    "first_token": "the target for the first token is missed",
    "queue": "the queue grows",
    "preemption": "a full cache preempts requests",
    "refusal": "requests are refused",
}
LIMITS: dict[Limit, str] = {
    "time": "the target for each token",
    "first_token": "the target for the first token",
    "cache": "the size of the KV cache",
    "slots": "the number of requests that a replica takes",
}


def traffic_in_words(traffic: TrafficSummary, role: Role) -> str:
    words = (
        f"The traffic has {counted(traffic.requests, 'request')}, at a mean of "
        f"{traffic.requests_per_s:.3g} a second."
    )
    if role != "prefill":
        words += (
            f" If each token took the target's time, up to {traffic.peak_requests} would decode at "
            "once."
        )
    if traffic.repeats:
        words += " The log ends before a pool is full, so it is sized as if it had gone on before."
    return words


def headlines(result: SizeResult) -> list[str]:
    provenance = result.provenance
    if not result.complete:
        return ["The search is not complete: these are its finished trials."]
    if result.pools and not result.replicas:
        return [headlines(pool)[0] for pool in result.pools.values()]
    replicas = result.replicas or provenance.replicas
    if not replicas:
        words = lacking_an_answer(result)
        return [f"{words[0].upper()}{words[1:]}."]
    pool = deployment(result, replicas)
    pool += f" behind a {provenance.router} router" if provenance.router else ""
    # Release 0.3.0 had no routers, and sized for one window.
    windows = f"{'every' if provenance.router else 'the busiest'} {_stretch(result)}"
    target, scope = targets(provenance), f"This leaves out {LEFT_OUT[provenance.role]}."
    if provenance.role == "decode" and (tokens := result.traffic.prompt_tokens_per_s):
        scope += f" Something else must prefill a mean of {tokens:,.0f} prompt tokens a second"
        scope += ", less its prefix hits."
    if not result.replicas:
        failures = result.estimates.pool.failures if result.estimates else []
        failures = failures or (result.failing_trial.failures if result.failing_trial else [])
        why = listed([FAILURES[failure] for failure in failures] or ["a trial failed"])
        verb = "does" if replicas == 1 else "do"
        return [f"{pool} {verb} not meet {target} in {windows}: {why}.", scope]
    answer = f"{pool} {'meets' if replicas == 1 else 'meet'} {target} in {windows} of the trace."
    if result.prefill_per_decode:
        answer += f" The ratio of prefill to decode is {result.prefill_per_decode:.3g} to 1."
    return [answer, scope, *_costs(result)]


def lacking_an_answer(result: SizeResult) -> str:
    kind = "prefill " if result.provenance.role == "prefill" else ""
    return f"no number of {kind}replicas holds this traffic: {_obstacle(result)}"


def deployment(result: SizeResult, replicas: int) -> str:
    provenance = result.provenance
    devices = result.devices or (provenance.devices and replicas * provenance.devices)
    if result.pools:
        prefill, decode = (result.pools[role].replicas or 0 for role in ("prefill", "decode"))
        words, devices = (
            f"{counted(prefill, 'replica')} for prefill and {decode} for decode",
            result.devices,
        )
    elif provenance.role == "both":
        words = f"{counted(replicas, 'replica')} that {'does' if replicas == 1 else 'do'} both"
    else:
        words = counted(replicas, f"{provenance.role} replica")
    # The accelerators stand before the processor.
    noun = "GPU" if re.match(r"\d+ x .*; ", provenance.hardware) else "device"
    return f"{words} ({counted(devices, noun)})" if devices else words


def targets(provenance: SizeProvenance) -> str:
    tpot, ttft = provenance.max_tpot_ms, provenance.max_ttft_ms
    of_tokens = [_as_statistic(f"{tpot:g}", provenance)] if tpot else []
    return listed([*of_tokens, *([_as_first_statistic(f"{ttft:g}", provenance)] if ttft else [])])


def target_of(needed: Needed) -> str:
    return " and ".join(f"{ms:g}" for ms in (needed.max_tpot_ms, needed.max_ttft_ms) if ms) + " ms"


def slow_prompts(result: SizeResult) -> str:
    slow = result.slow_prompts
    assert slow
    count = "one prompt misses" if slow.count == 1 else f"{slow.count:,} prompts miss"
    words = (
        f"{count} the target for the first token. {'It' if slow.count == 1 else 'The slowest'} "
        f"arrives at {when(result.traffic, slow.start_s)} with {slow.tokens:,} tokens, "
        f"{slow.uncached_tokens:,} of them not cached, and takes {slow.ms:,.0f} ms"
    )
    is_elsewhere = slow.shared_tokens > 2 * (slow.tokens - slow.uncached_tokens)
    if is_elsewhere and 2 * slow.shared_tokens > slow.tokens:
        words += f". An earlier request had {slow.shared_tokens:,} of them"
        is_blind = result.provenance.router != "session-hash"
        words += ", so --router session-hash may help" if is_blind else ", which were evicted"
    return words


def measured(result: SizeResult) -> list[str]:
    held, missed, lines = result.holding_trial, result.failing_trial, []
    for trial in filter(None, (held, missed) if result.complete else ()):
        words = f"Measured with {counted(trial.replicas, 'replica')}, in the {_stretch(result)} "
        words += f"from {when(result.traffic, trial.start_s)}: "
        words += f"the hardest share {_outcome(trial, result.provenance)}."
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


def estimated(result: SizeResult) -> list[str]:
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


def when(traffic: TrafficSummary, seconds: float) -> str:
    """By the log's own clock, if it has dates."""
    if traffic.began_at is None:
        return f"{seconds:.0f} s"
    moment = traffic.began_at + timedelta(seconds=seconds + 1e-3)
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}".strip()


def statistic_of(provenance: SizeProvenance) -> str:
    name = f"p{provenance.percentile:g}" if provenance.percentile else "mean"
    return f"{name} request TPOT" if provenance.percentile_of == "requests" else name


def limit_in_a_table(limit: str | None) -> str | None:
    return limit and limit.replace("_", " ")


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.3g}"


def _as_statistic(ms: str, provenance: SizeProvenance) -> str:
    unit = " a token" if provenance.percentile_of == "tokens" else ""
    return f"a {statistic_of(provenance)} of {ms} ms{unit}"


def first_statistic_of(provenance: SizeProvenance) -> str:
    return f"p{provenance.percentile:g}" if provenance.percentile else "mean"


def _as_first_statistic(ms: str, provenance: SizeProvenance) -> str:
    return f"a {first_statistic_of(provenance)} of {ms} ms to the first token"


def _times(held: Trial | PoolEstimate, provenance: SizeProvenance) -> list[str]:
    def rounded(ms: float, target: float | None) -> str:
        """A near miss is not rounded to the target."""
        return (
            f"{ms:.6g}" if target and ms > target and figure(ms) == figure(target) else figure(ms)
        )

    times = []
    if held.held_ms:
        times.append(_as_statistic(rounded(held.held_ms, provenance.max_tpot_ms), provenance))
    if ms := held.held_ttft_ms:
        times.append(_as_first_statistic(rounded(ms, provenance.max_ttft_ms), provenance))
    return times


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
    return (
        [f"{'The pools cost' if result.pools else 'The pool costs'} {listed(known)}.{at_full_load}"]
        if known
        else []
    )


def _outcome(trial: Trial, provenance: SizeProvenance) -> str:
    facts = [f"took {listed(times)}"] if (times := _times(trial, provenance)) else []
    if "queue" in trial.failures and trial.wait_ms:
        facts.append(f"had a request wait {trial.wait_ms.max / 1000:.2g} s")
    if trial.preemptions:
        lost = f" ({trial.preempted_share:.1%} of the time)" if trial.preempted_share else ""
        facts.append(f"had {counted(trial.preemptions, 'preemption')}{lost}")
    if trial.refused_requests:
        facts.append(f"had {counted(trial.refused_requests, 'request')} refused")
    return listed(facts or ["had no second token to time"])


def _pool(pool: PoolEstimate, result: SizeResult) -> str:
    words = f"its worst {_stretch(result)} has "
    words += listed(_times(pool, result.provenance) or ["no token to time"])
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
    if obstacle.cause == "prompts":
        return f"even on an idle replica, {slow_prompts(result)}"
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
