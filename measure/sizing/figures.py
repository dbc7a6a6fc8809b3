"""The figures of a trial, as they were measured."""

from typing import Any

import numpy as np

from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.sizing.observation import Observation, percentile_of
from kvfill.measure.sizing.replica import Limits
from kvfill.measure.sizing.result import Moment, Spread, Trial

MOMENTS = 60
# The client is behind its schedule when 1% of the requests go out later than this and two tokens,
# or in a prefill pool a twentieth of the target.
LATE_MS = 50


def trial_of(seen: Observation, limits: Limits, replicas: int, multiple: float) -> Trial:
    """Its outcome is that of the share by itself."""
    plan, replay, gaps, slo, tally = seen.plan, seen.replay, seen.gaps, seen.slo, seen.tally()
    is_timed, failures = bool(tally["times"][0]), slo.failures(tally)
    was_sent = replay.sent_at < seen.stop
    lags = spread_of((replay.sent_at[was_sent] - replay.due_at[was_sent]) * 1000)
    # A server that is done early has not been slow for the rest of the window.
    seconds = max(seen.stop - plan.lead, 1e-3)
    outputs = plan.arrivals["output_len"] + plan.generated
    served = (gaps.num_tokens / outputs[gaps.request]).sum()
    if not slo.decodes:
        served = np.count_nonzero((seen.firsts > plan.lead) & (seen.firsts <= seen.stop))
    moments = _moments(seen, limits)
    usages = [moment.cache_usage for moment in moments if moment.cache_usage is not None]
    read = [each.fullest for each in replay.readings if each.time >= plan.lead]
    return Trial(
        replicas=replicas,
        traffic_multiple=multiple,
        passed=not failures,
        failures=failures,
        start_s=plan.start,
        requests=int(seen.is_within.sum()),
        warm_requests=plan.num_warm,
        peak_requests=seen.peak_requests,
        queued_requests=int(seen.is_queued.sum()),
        refused_requests=int(seen.is_refused.sum()),
        tokens_per_s=gaps.num_tokens.sum() / seconds,
        requests_per_s=served / seconds,
        timed_steps=round(float((gaps.num_steps / seen.batches).sum())),
        held_ms=1000 * slo.statistic(tally)[0] if is_timed else None,
        tpot_ms_mean=gaps.ms.sum() / gaps.num_tokens.sum() if len(gaps.ms) else None,
        gap_ms=spread_of(gaps.ms),
        request_tpot_ms=spread_of(seen.tpots * 1000),
        wait_ms=spread_of(seen.waits * 1000),
        send_lag_ms=lags,
        client_was_slow=replay.client_was_slow
        or bool(lags and lags.p99 > max(LATE_MS, (2000 if slo.decodes else 50) * slo.seconds)),
        engine_step_ms=replay.engine_step_ms,
        acceptance_length=max(1, gaps.num_tokens.sum()) / max(1, gaps.num_steps.sum())
        if replay.speculates
        else None,
        cache_usage_peak=max([*read, *usages], default=None),
        cache_usage_mean=float(np.mean(usages)) if usages else None,
        preemptions=replay.preemptions,
        preempted_share=gaps.ms[seen.is_preempted].sum() / max(gaps.ms.sum(), 1e-9),
        prefilled_tokens=replay.prefilled_tokens,
        fidelity="+".join(sorted(replay.fidelities)) or None,
        fill_share=replay.fill_share,
        each_tpot_ms=_listed(seen.tpots * 1000),
        each_wait_ms=_listed(seen.waits * 1000),
        moments=moments,
        **(_of_prefill(seen) if plan.warm else {}),
    )


def _of_prefill(seen: Observation) -> dict[str, Any]:
    assert seen.plan.warm
    return {
        "role": "both" if seen.slo.decodes else "prefill",
        "ttft_ms": spread_of(seen.ttfts * 1000),
        "each_ttft_ms": _listed(seen.ttfts * 1000),
        "held_ttft_ms": 1000 * seen.slo.first_statistic(seen.tally())[0] or None,
        "prefix_hit_rate": seen.replay.prefix_hit_rate,
        "warm_cache_tokens": int(seen.plan.warm.cached["tokens"].sum()),
        "warm_up_s": seen.replay.warm_up_seconds,
    }


def _moments(seen: Observation, limits: Limits) -> list[Moment]:
    """The cache's use is worked out from the contexts, since reading it disturbs the server."""
    plan, gaps, slo = seen.plan, seen.gaps, seen.slo
    edges = np.linspace(plan.lead, seen.stop, MOMENTS + 1)
    of_gaps = np.searchsorted(edges[1:-1], gaps.time)
    ms, tokens = (np.bincount(of_gaps, x, MOMENTS) for x in (gaps.ms, gaps.num_tokens))
    seconds, counts, when = seen.times()
    of_times = np.searchsorted(edges[1:-1], when)
    order = np.argsort(of_times.astype(np.int8), kind="stable")
    each_rows = np.split(order, np.cumsum(np.bincount(of_times, minlength=MOMENTS))[:-1])
    sent = np.where(seen.is_refused, np.inf, seen.replay.sent_at)
    moments = []
    for index, (time, rows) in enumerate(zip((edges[1:] + edges[:-1]) / 2, each_rows, strict=True)):
        load, held = seen.load_at(time), None
        if len(rows):
            mean = float(np.average(seconds[rows], weights=counts[rows]))
            held = max(mean, percentile_of(seconds[rows], counts[rows], slo.percentile or 0))
        usage = round(min(1, limits.cache_share(*load)), 4)
        moments.append(
            Moment(
                time_s=round(time - plan.lead, 3),
                decoding=load.requests,
                waiting=int(np.count_nonzero((sent < time) & (seen.firsts > time))),
                tpot_ms=round(ms[index] / tokens[index], 3) if tokens[index] else None,
                held_ms=held and round(1000 * held, 3),
                cache_usage=usage if seen.replay.readings else None,
            )
        )
    return moments


def spread_of(values: Floats) -> Spread | None:
    values = values[~np.isnan(values)]
    if not len(values):
        return None
    p50, p90, p99 = np.percentile(values, [50, 90, 99])
    return Spread(mean=values.mean(), p50=p50, p90=p90, p99=p99, max=values.max())


def _listed(values: Floats) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.round(3).tolist()]
