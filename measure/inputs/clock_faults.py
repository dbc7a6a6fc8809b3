"""What a log's clock does to its times: it cuts them to a tick, slips, or is set back."""

from datetime import datetime

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.inputs.dates import date_at, seconds_of, time_in
from kvfill.measure.inputs.rows import Bools
from kvfill.measure.inputs.times import UNIX_SECONDS, LogClock
from kvfill.measure.inputs.trace_table import Floats, Ints, Lengths
from kvfill.measure.prompt_options import PromptOptions

CALENDAR_TICKS = (86_400, 3600, 60, 1)
MANY_TICKS, COARSE_SECONDS = 10, 0.5
# Strays are at most this share of the rows at either end, or so many. They lie beyond a gap that
# is so many times the longest among the others, and at least this share of their span and a minute.
STRAY_SHARE, FEW_STRAYS = 0.02, 3
STRAY_GAPS, STRAY_SPAN, STRAY_SECONDS = 10, 0.25, 60
HOUR, NIGHT_HOURS = 3600, 5


def tick_of(times: Floats, is_dated: bool) -> float:
    """The step of a clock that gave several requests the same time, or 0."""
    ticks = np.sort(times)
    is_new = np.append(True, ticks[1:] != ticks[:-1])
    if is_new.all():
        return 0.0
    is_crowded = MANY_TICKS <= np.count_nonzero(is_new) < len(times) / 2
    ticks = ticks[is_new]
    gaps = np.diff(ticks)
    # Equal crowds at even steps of a clock with no dates were written as bursts, on purpose.
    if is_crowded and (is_dated or np.diff(np.flatnonzero(is_new), 2).any()):
        step = float(np.quantile(gaps, 0.25, method="lower"))
        on_a_step = np.abs(gaps / step - np.round(gaps / step)) < 0.01
        if step >= COARSE_SECONDS and on_a_step.mean() > 0.9:
            return step
    if (ticks % 1).any() or len(ticks) < (2 if is_dated else MANY_TICKS):
        return 0.0
    for step in CALENDAR_TICKS:
        # Two times may be an hour apart by chance. Neighbouring ticks, or many dates, are not so.
        is_shown = (gaps == step).any() or (is_dated and step <= (60 if len(gaps) > 1 else 1))
        if is_shown and not (gaps % step).any() and not ticks[0] % min(step, 60):
            return step
    return 0.0


def spread(times: Floats, tick: float, lengths: Lengths, labels: Ints | None) -> None:
    """Moves each to a random moment of its tick. NaN stays.

    A log that is in the order of time keeps its order, which decides what a router does with it.
    """
    inputs, outputs = lengths
    if labels is not None:
        turns = np.flatnonzero((labels >= 0) & ~np.isnan(times))
        by_length = turns[np.lexsort((inputs[turns], times[turns], labels[turns]))]
    order = np.flatnonzero(~np.isnan(times))
    steps = np.diff(times[order])
    if (steps < 0).any():
        is_reversed = (steps <= 0).all()
        order = order[::-1] if is_reversed else np.lexsort((outputs, inputs, times))[: len(order)]
    del steps
    times[order] = np.sort(times[order] + np.random.default_rng(0).uniform(0, tick, len(order)))
    # Within a tick, a session's turns stay in the order in which its context grew.
    if labels is not None:
        times[by_length] = times[turns[np.lexsort((times[turns], labels[turns]))]]


def strays_in(seconds: Floats, is_dated: bool) -> Bools:
    """A time of NaN is none."""
    is_unset: Bools = (seconds <= 0) & is_dated
    times = seconds[~(np.isnan(seconds) | is_unset)]
    times.sort()
    few = min(max(FEW_STRAYS, int(STRAY_SHARE * len(times))), (len(times) - 1) // 4)
    if few < 1:
        return is_unset
    gaps = np.diff(times)
    span = times[-few - 1] - times[few]
    far = max(STRAY_GAPS * gaps[few:-few].max(), STRAY_SPAN * span, STRAY_SECONDS)
    before, after = np.flatnonzero(gaps[:few] > far), np.flatnonzero(gaps[-few:] > far)
    first = times[before[-1] + 1] if len(before) else times[0]
    last = times[after[0] - few - 1] if len(after) else times[-1]
    are_strays: Bools = is_unset | (seconds < first) | (seconds > last)
    return are_strays


def set_back_at(times: Floats) -> int | None:
    """Where local dates that are otherwise in order go back an hour at night, as in autumn."""
    steps = np.diff(times)
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):  # The newest is first.
        steps *= -1
    back = np.flatnonzero(steps < -HOUR / 2)
    # Requests that were in flight at the change are logged on both sides of it.
    if not len(back) or np.ptp(times[back]) > HOUR / 6 or steps[back].min() < -HOUR * 7 / 6:
        return None
    return int(back[0]) + 1 if times[back[0]] // HOUR % 24 < NIGHT_HOURS else None


def period_in(options: PromptOptions, times: LogClock) -> tuple[float, float]:
    """On the log's own clock."""
    since = -np.inf if options.since is None else _moment("--since", str(options.since), times)
    until = np.inf if options.until is None else _moment("--until", str(options.until), times)
    return since, until


def moment_in_words(seconds: float, times: LogClock) -> str:
    if not times.is_dated:
        return f"{round(seconds, 1):.12g} s"
    return date_at(seconds, times.zone).isoformat(" ", "seconds")


def _moment(flag: str, text: str, times: LogClock) -> float:
    """A date with no zone is in the log's own."""
    moment = time_in(text.strip())
    if not times.is_dated:
        if not isinstance(moment, float):
            raise KVFillError(f"{flag} is {text!r}, but this log has no dates: give it in seconds")
        return moment
    if isinstance(moment, float):
        seconds = [moment / 1000**power for power in range(4)]
        dated = [each for each in seconds if UNIX_SECONDS[0] < each < UNIX_SECONDS[1]]
        moment = date_at(dated[0], times.zone) if dated else None
    if not isinstance(moment, datetime):
        raise KVFillError(f"{flag} is {text!r}; write a date as '2024-05-31 18:15'")
    if moment.tzinfo and not times.zone:
        raise KVFillError(f"{flag} has a time zone, and this log's dates have none: leave it out")
    return seconds_of(moment.replace(tzinfo=moment.tzinfo or times.zone))
