"""Puts a sizing into a table and words."""

from collections.abc import Iterator

from kvfill.measure.results.layout import Column, Report, Table, figure, listed, share, table_of
from kvfill.measure.sizing.result import SizeResult, Spread, TrafficSummary, Trial
from kvfill.text import counted

SCOPE = "This sizes the decode pool alone: it leaves out prefill, and the transfer of KV."
LEFT_OUT = (
    "Prefill, and the transfer of KV to the decode pool. A wait here is no time to first token, "
    "and a server that also prefills needs more replicas.",
    "A router that knows each replica's prefixes. New sessions go to the least loaded one.",
    "Spare replicas, for failures and for traffic beyond this trace's.",
)
OUTCOMES = {"target": "missed the target", "queue": "queue grew", "preemption": "preempted"}


def size_report(result: SizeResult) -> Report:
    report = trials_report(result)
    return report._replace(notes=[*report.notes, *answers(result)])


def trials_report(result: SizeResult) -> Report:
    """Without the answer, which a page opens with."""
    provenance, trial = result.provenance, result.holding_trial or next(iter(result.trials), None)
    notes = [f"The strategy is {why}."] if (why := provenance.strategy_reason) else []
    start = result.traffic.window_start_s
    if trial and trial.start_s != start:
        notes.append(
            f"Requests end sooner than the target allows, so the window of "
            f"{counted(trial.replicas, 'replica')} was moved back to {trial.start_s:.0f} s."
        )
    if trial and trial.fill_share is not None:
        notes.append(f"{SCOPE} Filling the cache took {trial.fill_share:.2%} of the time.")
    else:
        notes.append(f"{SCOPE} The server does not tell what share of the time went to filling.")
    title = f"Replicas of {provenance.model} for {provenance.prompts}"
    return Report(title, _trials_table(result), result.warnings, notes)


def window_in_words(traffic: TrafficSummary) -> str:
    return (
        f"The busiest {_stretch(traffic)} of the traffic, from {traffic.window_start_s:.0f} s on, "
        f"has {traffic.window_requests_per_s:.3g} requests a second, against a mean of "
        f"{traffic.requests_per_s:.3g}. At the target's pace, up to {traffic.peak_requests} would "
        "decode at once."
    )


def answers(result: SizeResult) -> list[str]:
    held, missed = result.holding_trial, result.failing_trial
    lines = (
        [] if result.complete else ["The search is not complete: these are its finished trials."]
    )
    if not (held and result.replicas):
        if result.complete and missed:
            lines.append(
                "No number of replicas holds this traffic: even with one user on each, "
                f"{_why(missed, result)}."
            )
        return lines
    devices = f" ({counted(result.devices, 'device')})" if result.devices else ""
    words = f"{counted(result.replicas, 'replica')}{devices} hold{_s(result.replicas)} the "
    words += f"busiest {_stretch(result.traffic)}"
    words += f" at {_held(held, result)}" if held.held_ms else ""
    if missed:
        verb = "does" if missed.replicas == 1 else "do"
        words += f"; {missed.replicas} {verb} not, as {_why(missed, result)}"
    return [*lines, f"{words}.", *_capacity(result)]


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.3g}"


def _capacity(result: SizeResult) -> Iterator[str]:
    rate, failed = result.requests_per_s_per_replica or 0, result.requests_per_s_that_failed
    words = f"A replica held {rate:.3g} requests a second"
    words += f" ({figure(result.tokens_per_s_per_replica or 0)} tokens/s)"
    words += f", and failed at {failed:.3g}." if failed else ", the most that was tried."
    if (headroom := result.headroom or 1) > 1:
        subject = "it holds" if result.replicas == 1 else f"the {result.replicas} hold"
        words += f" So {subject} at least {headroom:.3g} times this traffic."
    yield words
    mean, full = result.cost_per_million_tokens, result.cost_per_million_tokens_at_full_load
    if mean and full:
        yield (
            f"A million output tokens cost {money(mean)} at the trace's mean rate, and "
            f"{money(full)} at full load."
        )


def _s(count: int) -> str:
    return "s" if count == 1 else ""


def _stretch(traffic: TrafficSummary) -> str:
    return "minute" if traffic.window_s == 60 else f"{round(traffic.window_s, 2):g} s"


def _held(trial: Trial, result: SizeResult) -> str:
    percentile = result.provenance.percentile
    is_mean = not percentile or trial.held_ms == trial.tpot_ms_mean
    ms, target = trial.held_ms or 0, result.provenance.max_tpot_ms
    shown = f"{ms:.6g}" if ms > target and figure(ms) == figure(target) else figure(ms)
    return f"a {'mean' if is_mean else f'p{percentile:g}'} of {shown} ms a token"


def _why(trial: Trial, result: SizeResult) -> str:
    longest = trial.wait_ms.max / 1000 if trial.wait_ms else 0
    words = {
        "target": f"the target was missed with {_held(trial, result)}",
        "queue": f"the queue grew until a request waited {longest:.2g} s",
        "preemption": f"a full cache caused {counted(trial.preemptions, 'preemption')}",
    }
    return listed([words[failure] for failure in trial.failures] or ["a trial failed"])


def outcome_of(trial: Trial) -> str:
    words = ", ".join(OUTCOMES[failure] for failure in trial.failures) or "passed"
    return f"void ({words})" if trial.void else words


def _p99(spread: Spread | None) -> float | None:
    return spread.p99 if spread else None


def _trials_table(result: SizeResult) -> Table:
    percentile = result.provenance.percentile
    has_more = any(trial.traffic_multiple != 1 for trial in result.trials)
    columns: list[Column[Trial]] = [
        Column(
            "outcome",
            "Whether the replica held its share, or why not. A void trial began with a warm start "
            "that did not fit the server's pace, and does not count.",
            outcome_of,
        ),
        Column("replicas", "How many shares the window was cut into.", lambda t: t.replicas),
        Column(
            "traffic",
            "How many times the trace's users there were.",
            lambda trial: f"x{trial.traffic_multiple:.3g}" if has_more else None,
        ),
        Column("requests", "Those of the share, warm ones included.", lambda t: t.requests),
        Column("at once", "The most that decoded together.", lambda t: t.peak_requests),
        Column("mean ms", "The mean time for a token.", lambda trial: trial.tpot_ms_mean),
        Column(
            f"p{percentile or 0:g} ms",
            f"The time that {percentile or 0:g}% of the tokens stay under, or the mean if higher.",
            lambda trial: trial.held_ms if percentile else None,
        ),
        Column(
            "wait p99 ms",
            "From sending a request until its first token, for 99% of them. It has no prefill.",
            lambda trial: _p99(trial.wait_ms),
        ),
        Column(
            "cache peak",
            "The most of the KV cache that was seen in use, on the fullest rank.",
            lambda trial: share(trial.cache_usage_peak),
        ),
        Column("tok/s", "The replica's output tokens over time.", lambda t: t.tokens_per_s),
    ]
    return _numbered(columns, result, text_columns=2)


def details_table(result: SizeResult) -> Table:
    """What only the page has room for."""
    columns: list[Column[Trial]] = [
        Column("warm", "Requests that were in flight from the start.", lambda t: t.warm_requests),
        Column(
            "gap p99 ms",
            "The silence between two chunks of a stream that 99% of them stay under.",
            lambda trial: _p99(trial.gap_ms),
        ),
        Column(
            "longest gap ms",
            "The longest such silence.",
            lambda trial: trial.gap_ms.max if trial.gap_ms else None,
        ),
        Column(
            "request TPOT p99 ms",
            "Each request's own mean time for a token, for 99% of the requests.",
            lambda trial: _p99(trial.request_tpot_ms),
        ),
        Column(
            "engine step ms",
            "The mean step by the server's own clock, before its front end.",
            lambda trial: trial.engine_step_ms,
        ),
        Column(
            "accept length",
            "With speculation, the tokens that a request gains in a step.",
            lambda trial: trial.acceptance_length,
        ),
        Column("preemptions", "How often a request lost its cache.", lambda t: t.preemptions),
        Column("filling", "The share of the time that fills took.", lambda t: share(t.fill_share)),
        Column(
            "send lag p99 ms",
            "How far behind its schedule the client sent 99% of the requests, at most.",
            lambda trial: _p99(trial.send_lag_ms),
        ),
    ]
    return _numbered(columns, result, text_columns=1)


def _numbered(columns: list[Column[Trial]], result: SizeResult, text_columns: int) -> Table:
    number: Column[tuple[int, Trial]] = Column("trial", "In the order of time.", lambda r: r[0])
    others = [column.of(_trial_of) for column in columns]
    return table_of([number, *others], list(enumerate(result.trials, 1)), text_columns)


def _trial_of(row: tuple[int, Trial]) -> Trial:
    return row[1]
