"""Gives a trace's requests their times: the file's own, or those of another rate."""

import math
from dataclasses import replace

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.inputs.files import MAX_PROMPTS
from kvfill.measure.inputs.trace_table import Floats, Ints, Trace

# Poisson arrivals go on for so many windows, once the pool has filled.
POISSON_WINDOWS = 5


def sessions_begin_together(trace: Trace) -> bool:
    """Then its times, if it has any, say nothing of how often a session comes."""
    starts = np.full(len(trace), np.nan)
    np.fmin.at(starts, trace.requests["session"], trace.requests["time"])
    return not (starts > 0).any()


def in_order(trace: Trace, pace: float) -> Trace:
    """By their arrival, where a token takes `pace` seconds."""
    times = trace.arrivals(pace)
    order = np.argsort(times, kind="stable")
    ordered = trace.take(order)
    ordered.requests["time"] = times[order]
    return ordered


def rescaled(trace: Trace, rate: float, pace: float, window: float) -> Trace:
    """If that makes it too short to fill a pool, it is repeated."""
    requests, period = trace.requests.copy(), len(trace) / rate
    timed = np.count_nonzero(~np.isnan(requests["time"]))
    requests["time"] *= period * (timed - 1) / timed / np.nanmax(requests["time"])
    once = in_order(replace(trace, requests=requests), pace)
    lasting = 2 * _longest_life(once, pace, whole_sessions=False) + window
    if lasting <= period:
        return once
    _require_few_enough(rate, lasting)
    sessions = len(np.unique(requests["session"]))
    copies, picks = np.divmod(np.arange(math.ceil(lasting / period) * sessions), sessions)
    return _placed(once, picks, copies * period, copies)


def poisson(trace: Trace, rate: float, pace: float, window: float) -> Trace:
    """Its sessions in a seeded random order, as often as it takes. Each keeps its own timing."""
    requests = trace.requests.copy()
    opens = requests["session"] == np.arange(len(trace))
    if not trace.has_times:  # A turn with no delay follows the one before it at once.
        requests["delay"] = np.where(opens, np.nan, np.nan_to_num(requests["delay"]))
        requests["time"] = 0.0
    once = in_order(replace(trace, requests=requests), pace)
    lasting = _longest_life(once, pace, whole_sessions=True) + POISSON_WINDOWS * window
    _require_few_enough(rate, lasting)
    sessions, generator = int(opens.sum()), np.random.default_rng(0)
    sessions_per_s = rate * sessions / len(trace)
    count = max(2, round(lasting * sessions_per_s))
    copies = np.arange(count) // sessions
    rounds = np.tile(np.arange(sessions), (copies[-1] + 1, 1))
    picks = generator.permuted(rounds, axis=1).ravel()[:count]
    starts = np.sort(generator.uniform(0, count / sessions_per_s, count))
    return _placed(once, picks, starts - starts[0], copies)


def overlaid(trace: Trace, multiple: float) -> Trace:
    """So many times as many users, who each do what one of its own does, a moment later."""
    sessions = len(np.unique(trace.requests["session"]))
    whole, part = divmod(round(multiple * sessions), sessions)
    evenly = np.arange(part) * sessions // max(1, part)
    picks = np.concatenate([np.tile(np.arange(sessions), whole), evenly])
    copies = np.arange(len(picks)) // sessions
    # So steady traffic stays steady, and a burst stays a burst.
    gap = np.median(np.diff(trace.requests["time"])) if len(trace) > 1 else 0.0
    return _placed(trace, picks, copies / math.ceil(multiple) * gap, copies)


def _placed(trace: Trace, picks: Ints, shifts: Floats, copies: Ints) -> Trace:
    """Each picked session, later by its shift. Sessions of different copies share no tokens."""
    by_session = np.argsort(trace.requests["session"], kind="stable")
    _, firsts, counts = np.unique(
        trace.requests["session"][by_session], return_index=True, return_counts=True
    )
    pick = np.repeat(np.arange(len(picks)), counts[picks])
    turn = np.arange(len(pick)) - (np.cumsum(counts[picks]) - counts[picks])[pick]
    placed = trace.take(by_session[firsts[picks][pick] + turn])
    placed.requests["time"] += shifts[pick]
    placed.requests["session"] = pick
    placed.requests["scope"] += copies[pick] * (trace.requests["scope"].max() + 1)
    return placed.take(np.argsort(placed.requests["time"], kind="stable"))


def _longest_life(trace: Trace, pace: float, whole_sessions: bool) -> float:
    lives = trace.requests["output_len"] * pace
    return float((lives + trace.requests["time"] if whole_sessions else lives).max())


def _require_few_enough(rate: float, seconds: float) -> None:
    if rate * seconds > MAX_PROMPTS:
        raise KVFillError(
            f"at {rate:g} requests a second, the {seconds:.0f} s that it takes to fill a pool "
            f"would have over {MAX_PROMPTS:,}: size a part of that --rate"
        )
