"""A trace's requests in the order of their arrival: at the file's own times, or at another rate."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.errors import KVFillError
from kvfill.measure.inputs.prefixes import Prefixes, prefixes_of
from kvfill.measure.inputs.sessions import NO_TURN, previous_turns
from kvfill.measure.inputs.trace_table import Floats, Ints, Trace, arrival_times

Arrivals: TypeAlias = NDArray[np.void]  # of ARRIVAL
ARRIVAL = np.dtype(
    [
        ("time", np.float64),  # in seconds; for a turn with a delay, at the pace that was given
        ("delay", np.float64),  # NaN unless it comes this long after its session's previous turn
        ("prompt_len", np.int32),
        ("output_len", np.int32),
        ("session", np.int32),
        ("prefix", np.int32),  # in the trace's tree of prefixes
        ("copy", np.int32),  # Copies of a session share only the prefixes that sessions share.
        ("continues", np.bool_),  # Its prompt begins with that of its session's previous turn.
    ]
)
MAX_MADE_UP = 10_000_000
LONGEST = np.iinfo(np.int32).max // 2


def sessions_begin_together(requests: NDArray[np.void]) -> bool:
    """Then their times, if they have any, say nothing of how often a session comes."""
    starts = np.full(int(requests["session"].max()) + 1, np.nan)
    np.fmin.at(starts, requests["session"], requests["time"])
    return not (starts > np.nanmin(starts, initial=np.inf)).any()


def arrivals_of(trace: Trace) -> tuple[Arrivals, Prefixes]:
    """In the file's order. A turn with a delay has no time yet."""
    requests, arrivals = trace.requests, np.zeros(len(trace), ARRIVAL)
    for name in ("time", "delay", "session", "continues"):
        arrivals[name] = requests[name]
    for name in ("prompt_len", "output_len"):
        arrivals[name] = requests[name].clip(max=LONGEST)
    prefixes, arrivals["prefix"] = prefixes_of(trace)
    if not trace.has_times:  # A turn with no delay follows the one before it at once.
        opens = previous_turns(arrivals["session"]) == NO_TURN
        arrivals["delay"] = np.where(opens, np.nan, np.nan_to_num(arrivals["delay"]))
        arrivals["time"] = 0.0
    return arrivals, prefixes


def awaited_turns(arrivals: Arrivals) -> Ints:
    """The turn whose end each request waits for. Without that turn, it comes at its own time."""
    waits = ~np.isnan(arrivals["delay"])
    if not waits.any():
        return np.full(len(arrivals), NO_TURN)
    return np.where(waits, previous_turns(arrivals["session"]), NO_TURN)


def in_order(arrivals: Arrivals, pace: float) -> Arrivals:
    """Turns with a delay get the times that they would have if a token took `pace` seconds.

    It changes what it is given, since that may be most of the memory.
    """
    arrivals["time"] = arrival_times(arrivals, pace)
    return _sorted(arrivals)


def period_of(arrivals: Arrivals) -> float:
    """The seconds after which it would begin again. Turns with a delay may come later."""
    times = arrivals["time"][np.isnan(arrivals["delay"])]
    return float(np.ptp(times)) * len(times) / max(1, len(times) - 1)


def rescaled(
    arrivals: Arrivals, earlier: Arrivals, rate: float, pace: float
) -> tuple[Arrivals, float]:
    """With all times closer or further apart, and the seconds that they then stand for.

    The times of those that came `earlier` change with them, and do not count for the rate.
    """
    first, period = arrivals["time"][0], len(arrivals) / rate
    factor = period / period_of(arrivals)
    for times in (earlier["time"], arrivals["time"]):
        times -= first
        times *= factor
    return in_order(arrivals, pace), period


def poisson(arrivals: Arrivals, rate: float, seconds: float) -> tuple[Arrivals, float]:
    """Sessions in a seeded random order, for about so many seconds, and the exact seconds.

    Each keeps its own timing, so its later turns may lie beyond those.
    """
    _require_few_enough(rate, seconds)
    sessions, generator = len(np.unique(arrivals["session"])), np.random.default_rng(0)
    count = max(2, round(seconds * rate * sessions / len(arrivals)))
    copies = np.arange(count) // sessions
    rounds = np.tile(np.arange(sessions), (copies[-1] + 1, 1))
    picks = generator.permuted(rounds, axis=1).ravel()[:count]
    placed, pick = _picked(arrivals, picks, copies)
    period, starts = len(placed) / rate, np.sort(generator.random(count))
    placed["time"] += (starts - starts[0])[pick] * period - arrivals["time"][0]
    return _sorted(placed), period


def looped(arrivals: Arrivals, period: float, start: float, stop: float) -> Arrivals:
    """What arrives in this stretch if it all happens again, with new users, in every period.

    So a turn that comes long after its session began stands in for one of an earlier session.
    """
    _require_few_enough(len(arrivals) / period, stop - start)
    first_laps = np.ceil((start - arrivals["time"]) / period).astype(np.int64)
    counts = np.ceil((stop - arrivals["time"]) / period).astype(np.int64) - first_laps
    rows, nth = _repeated(counts)
    laps, placed = first_laps[rows] + nth, arrivals[rows]
    placed["time"] += laps * period
    for name in ("session", "copy"):
        pairs = laps * (int(placed[name].max()) + 1) + placed[name]
        placed[name] = np.unique(pairs, return_inverse=True)[1]
    return _sorted(placed)


def multiplied(arrivals: Arrivals, multiple: float) -> Arrivals:
    """So many times as many users. A new one does what one of its own does, a moment later."""
    _, firsts = np.unique(arrivals["session"], return_index=True)
    sessions, generator = len(firsts), np.random.default_rng(0)
    # Before the next session begins, so that steady traffic stays steady, and a burst a burst.
    starts = np.sort(arrivals["time"][firsts])
    gaps = np.diff(starts, append=starts[-1])
    gaps = np.minimum(gaps, np.append(gaps[:1], gaps[:-1]))
    room = np.zeros(sessions)
    room[np.argsort(firsts)] = gaps
    added = round((multiple - 1) * sessions)
    picks = np.resize(generator.permutation(sessions), added)
    new, pick = _picked(arrivals, picks, 1 + np.arange(added) // sessions)
    new["time"] += (room[picks] * generator.random(added))[pick]
    new["session"] += arrivals["session"].max() + 1
    return _sorted(np.concatenate([arrivals, new]))


def _picked(arrivals: Arrivals, picks: Ints, copies: Ints) -> tuple[Arrivals, Ints]:
    """The requests of each picked session, as a new session, and which pick each belongs to."""
    by_session = np.argsort(arrivals["session"], kind="stable")
    _, firsts, counts = np.unique(
        arrivals["session"][by_session], return_index=True, return_counts=True
    )
    pick, turn = _repeated(counts[picks])
    placed = arrivals[by_session[firsts[picks][pick] + turn]]
    placed["session"] = pick
    placed["copy"] += copies[pick] * (arrivals["copy"].max() + 1)
    return placed, pick


def _repeated(counts: Ints) -> tuple[Ints, Ints]:
    """Each index as often as its count, and which time that is."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


def _sorted(arrivals: Arrivals) -> Arrivals:
    times: Floats = arrivals["time"]
    if (times[1:] < times[:-1]).any():
        order = np.argsort(times, kind="stable")
        for name in ARRIVAL.names or ():  # One column at a time takes little memory.
            arrivals[name] = arrivals[name][order]
    return arrivals


def _require_few_enough(rate: float, seconds: float) -> None:
    if not math.isfinite(rate * seconds) or rate * seconds > MAX_MADE_UP:
        raise KVFillError(
            f"at {rate:g} requests a second, the {seconds:.0f} s that it takes to fill a pool "
            f"would have over {MAX_MADE_UP:,}: size a part of that --rate"
        )
