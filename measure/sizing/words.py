"""The phrases that a sizing's sentences, tables and plots have in common."""

from datetime import timedelta

from kvfill.measure.results.layout import figure, listed
from kvfill.measure.sizing.result import (
    Estimates,
    Needed,
    PoolEstimate,
    Role,
    SizeProvenance,
    SizeResult,
    TrafficSummary,
    Trial,
)
from kvfill.text import counted

FAILURES = {
    "target": "the target for a token is missed",
    "first_token": "the target for the first token is missed",
    "queue": "the queue grows",
    "preemption": "a full cache preempts requests",
    "refusal": "requests are refused",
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


def targets(provenance: SizeProvenance) -> str:
    tpot, ttft = provenance.max_tpot_ms, provenance.max_ttft_ms
    of_tokens = [_as_statistic(f"{tpot:g}", provenance)] if tpot else []
    return listed([*of_tokens, *([_as_first_statistic(f"{ttft:g}", provenance)] if ttft else [])])


def target_of(needed: Needed) -> str:
    return " and ".join(f"{ms:g}" for ms in (needed.max_tpot_ms, needed.max_ttft_ms) if ms) + " ms"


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


def times_of(held: Trial | PoolEstimate, provenance: SizeProvenance) -> list[str]:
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


def window_of(result: SizeResult) -> str:
    seconds = result.provenance.window if result.provenance.router else result.traffic.window_s
    return "minute" if seconds == 60 else f"{round(seconds, 2):g} s"


def count_of(needed: Needed, estimates: Estimates) -> str:
    return f"over {estimates.most_replicas}" if needed.replicas is None else str(needed.replicas)


def measures_of(trial: Trial, provenance: SizeProvenance) -> str:
    facts = [f"took {listed(times)}"] if (times := times_of(trial, provenance)) else []
    if "queue" in trial.failures and trial.wait_ms:
        facts.append(f"had a request wait {trial.wait_ms.max / 1000:.2g} s")
    if trial.preemptions:
        lost = f" ({trial.preempted_share:.1%} of the time)" if trial.preempted_share else ""
        facts.append(f"had {counted(trial.preemptions, 'preemption')}{lost}")
    if trial.refused_requests:
        facts.append(f"had {counted(trial.refused_requests, 'request')} refused")
    return listed(facts or ["had no second token to time"])
