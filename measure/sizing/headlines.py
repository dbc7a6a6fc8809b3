"""Puts the answer of a sizing into sentences, or the reason that it has none."""

import re

from kvfill.measure.results.layout import listed
from kvfill.measure.sizing.result import (
    Obstacle,
    Role,
    SizeResult,
)
from kvfill.measure.sizing.words import (
    FAILURES,
    measures_of,
    money,
    targets,
    when,
    window_of,
)
from kvfill.text import counted

PREFILL, DECODING = "prefill", "decoding"
TRANSFER, SPARES = "the transfer of KV", "spare replicas"
LEFT_OUT: dict[Role, list[str]] = {
    "decode": [PREFILL, TRANSFER, SPARES],
    "prefill": [DECODING, TRANSFER, SPARES],
    "both": [SPARES],
    "split": [TRANSFER, SPARES],
}
# As the page has them.
AT_LENGTH = {
    PREFILL: "Prefill. A wait here is no time to first token, and a server that also prefills "
    "needs more replicas.",
    DECODING: "Decoding.",
    TRANSFER: "The transfer of KV from the prefill pool to the decode pool, which delays the "
    "second token.",
    SPARES: "Spare replicas, for failures and for traffic beyond this trace's.",
}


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
    windows = f"{'every' if provenance.router else 'the busiest'} {window_of(result)}"
    target, scope = targets(provenance), f"This leaves out {listed(LEFT_OUT[provenance.role])}."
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
    kind = "" if result.provenance.role == "both" else f"{result.provenance.role} "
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
        if result.provenance.router != "session-hash":
            return f"{words}, so --router session-hash may help"
        has_ranks = (result.provenance.data_parallel_size or 1) > 1
        words += f", which were evicted{' or lie on another rank' * has_ranks}"
    return words


def costs_of(result: SizeResult, by_the_month: bool) -> list[str]:
    costs = {
        "an hour": result.cost_per_hour,
        "a month": result.cost_per_month if by_the_month else None,
        "for a million output tokens": result.cost_per_million_tokens,
    }
    return [f"{money(cost)} {of}" for of, cost in costs.items() if cost]


def _costs(result: SizeResult) -> list[str]:
    known = costs_of(result, by_the_month=True)
    full = result.cost_per_million_tokens_at_full_load
    at_full_load = f" At full load a million cost {money(full)}." if full else ""
    return (
        [f"{'The pools cost' if result.pools else 'The pool costs'} {listed(known)}.{at_full_load}"]
        if known
        else []
    )


def _obstacle(result: SizeResult) -> str:
    obstacle: Obstacle | None = result.obstacle
    if obstacle is None or obstacle.cause == "traffic":
        trial = result.failing_trial
        if trial is None:
            return "no pool that was simulated does"
        share = f"even with {counted(trial.replicas, 'replica')}, the hardest share"
        return f"{share} {measures_of(trial, result.provenance)}"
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
