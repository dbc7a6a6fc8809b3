"""Puts a sizing into tables."""

from functools import partial
from operator import itemgetter

from kvfill.measure.results.layout import Column, Report, Table, share, table_of
from kvfill.measure.sizing import words
from kvfill.measure.sizing.answer import HOURS_A_MONTH
from kvfill.measure.sizing.findings import findings
from kvfill.measure.sizing.headlines import headlines
from kvfill.measure.sizing.result import Needed, SizeResult, Spread, Trial

OUTCOMES = {
    "target": "missed the target",
    "first_token": "late first tokens",
    "queue": "queue grew",
    "preemption": "preempted",
    "refusal": "refused",
}


def size_report(result: SizeResult) -> Report:
    """The answer comes last, where a terminal leaves it in sight."""
    provenance = result.provenance
    notes = [f"The strategy is {provenance.strategy_reason}."] if provenance.strategy_reason else []
    title = f"Replicas of {provenance.model} for {provenance.prompts}"
    notes += [*findings(result), *headlines(result)]
    return Report(title, _trials_table(result), result.warnings, notes)


def estimates_table(result: SizeResult) -> Table:
    estimates, rows = result.estimates, []
    if estimates:
        rows += [(f"Behind a {each.router} router", each) for each in estimates.by_router]
        rows += [(f"{x.traffic_multiple:g} times the traffic", x) for x in estimates.by_traffic]
        rows += [(f"A target of {words.target_of(each)}", each) for each in estimates.by_target]
    return _needs_table(result, "question", rows)


def hours_table(result: SizeResult) -> Table:
    hours = result.estimates.by_hour if result.estimates else []
    rows = [(words.when(result.traffic, each.start_s or 0), each) for each in hours]
    return _needs_table(result, "hour from", rows, is_hourly=True)


def _needs_table(
    result: SizeResult, heading: str, rows: list[tuple[str, Needed]], is_hourly: bool = False
) -> Table:
    estimates, devices = result.estimates, result.provenance.devices
    an_hour = (devices or 0) * (result.provenance.price_per_gpu_hour or 0)

    def cost(needed: Needed, hours: float) -> str | None:
        return (
            words.money(needed.replicas * an_hour * hours) if needed.replicas and an_hour else None
        )

    def hours_for_a_million(needed: Needed) -> float:
        return 1e6 / 3600 / result.traffic.tokens_per_s / (needed.traffic_multiple or 1)

    columns: list[Column[Needed]] = [
        Column("replicas", "", lambda each: words.count_of(each, estimates) if estimates else None),
        Column("devices", "", lambda each: devices and each.replicas and devices * each.replicas),
        Column("cost an hour", "", lambda each: cost(each, 1)),
        Column("a month", "", lambda each: cost(each, HOURS_A_MONTH)),
        Column("a million tokens", "", lambda each: cost(each, hours_for_a_million(each))),
    ]
    names: Column[tuple[str, Needed]] = Column(heading, "", itemgetter(0))
    shown = 3 if is_hourly else 4 if result.provenance.role == "prefill" else None
    figures = [column.of(itemgetter(1)) for column in columns[:shown]]
    return table_of([names, *figures], rows)._replace(meanings={})


def outcome_of(trial: Trial) -> str:
    outcome = ", ".join(OUTCOMES[failure] for failure in trial.failures) or "passed"
    return f"void ({outcome})" if trial.void else outcome


def _p99(spread: Spread | None) -> float | None:
    return spread.p99 if spread else None


def _first_token_ms(name: str, trial: Trial) -> float | None:
    return getattr(trial.ttft_ms, name) if trial.ttft_ms else None


def _trials_table(result: SizeResult) -> Table:
    percentile, name = result.provenance.percentile, words.statistic_of(result.provenance)
    has_more = any(trial.traffic_multiple != 1 for trial in result.trials)
    is_the_mean = not percentile and result.provenance.percentile_of == "tokens"
    first = words.first_statistic_of(result.provenance)
    columns: list[Column[Trial]] = [
        Column("pool", "Which of the two it is of.", lambda t: t.role if result.pools else None),
        Column(
            "outcome",
            "Whether the pool meets the target with this replica's share as it was measured. A "
            "void trial does not count: a second run disagreed, or the client was slow.",
            outcome_of,
        ),
        Column(
            "worst for",
            "The limit that its window and its share are the worst for.",
            lambda t: words.limit_in_a_table(t.limit),
        ),
        Column("replicas", "How many replicas shared the traffic.", lambda t: t.replicas),
        Column(
            "traffic",
            "How many times the trace's users there were.",
            lambda trial: f"x{trial.traffic_multiple:.3g}" if has_more else None,
        ),
        Column("requests", "Those of the share, warm ones included.", lambda t: t.requests),
        Column("at once", "The most that decoded together.", lambda t: t.peak_requests or None),
        Column("mean ms", "The mean time for a token.", lambda trial: trial.tpot_ms_mean),
        Column(
            f"{name} ms",
            "What is held to the target, as measured on this share. It is never below the mean.",
            lambda trial: None if is_the_mean else trial.held_ms,
        ),
        Column(
            "forecast ms",
            "What the simulation expected of that, before the trial.",
            lambda trial: trial.forecast_ms,
        ),
        Column(
            "wait p99 ms",
            "From sending a request until its first token, for 99% of them. It has no prefill.",
            lambda trial: _p99(trial.wait_ms) if trial.role == "decode" else None,
        ),
        Column(
            f"TTFT {first} ms",
            "The time to the first token that is held to the target, as measured on this share.",
            lambda trial: trial.held_ttft_ms,
        ),
        Column(
            "TTFT forecast",
            "What the simulation expected of that, before the trial.",
            lambda trial: trial.forecast_ttft_ms,
        ),
        Column(
            "hits",
            "The share of the prompt tokens that the server's prefix cache had.",
            lambda trial: share(trial.prefix_hit_rate),
        ),
        Column(
            "cache peak",
            "The most of the KV cache in use, by the contexts in flight and the server's readings.",
            lambda trial: None if trial.role == "prefill" else share(trial.cache_usage_peak),
        ),
        Column(
            "preempted",
            "The share of the requests' time that they spent preempted.",
            lambda trial: (
                share(trial.preempted_share) if any(t.preemptions for t in result.trials) else None
            ),
        ),
        Column("tok/s", "The replica's output tokens over time.", lambda t: t.tokens_per_s or None),
    ]
    return _numbered(
        columns, result, text_columns=2 + bool(result.provenance.router) + bool(result.pools)
    )


def details_table(result: SizeResult) -> Table:
    """What only the page has room for."""
    columns: list[Column[Trial]] = [
        Column(
            "window from",
            "When it begins in the trace.",
            lambda t: words.when(result.traffic, t.start_s),
        ),
        Column(
            "pool ms",
            "What the simulation expected of the whole pool in that window.",
            lambda t: t.pool_ms,
        ),
        Column("warm", "Requests that were in flight from the start.", lambda t: t.warm_requests),
        Column(
            "warm cache",
            "The tokens that the prefix cache held at the start, beside those in flight.",
            lambda trial: trial.warm_cache_tokens,
        ),
        *(
            Column[Trial](
                f"TTFT {name} ms",
                "Of the times to the first token, for the requests that arrive in the window.",
                partial(_first_token_ms, name),
            )
            for name in ("mean", "p50", "p90", "max")
        ),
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
    return _numbered(columns, result, text_columns=2)


def _numbered(columns: list[Column[Trial]], result: SizeResult, text_columns: int) -> Table:
    number: Column[tuple[int, Trial]] = Column("trial", "In the order of time.", lambda r: r[0])
    pools = result.pools.values() or [result]
    rows = [row for pool in pools for row in enumerate(pool.trials, 1)]
    others = [column.of(_trial_of) for column in columns]
    return table_of([number, *others], rows, text_columns)


def _trial_of(row: tuple[int, Trial]) -> Trial:
    return row[1]
