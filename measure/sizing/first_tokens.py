"""Adds the first tokens to a simulation's windows, each by when its request arrived."""

from typing import Any

import numpy as np

from kvfill.measure.compiled import compiled
from kvfill.measure.inputs.trace_table import Floats, Ints
from kvfill.measure.sizing.slo import SLO, Tallies


def tally_first_tokens(
    windows: Tallies, ticks: Ints, length: int, seconds: Floats, slo: SLO, least: int
) -> None:
    """A window has `length` ticks, and the requests are in the order of their `ticks`.

    One with fewer than `least` requests takes in those before it too.
    """
    firsts = np.arange(len(windows))
    low, high = np.searchsorted(ticks, firsts), np.searchsorted(ticks, firsts + length)

    def sums(values: Floats) -> Floats:
        until = np.append(0.0, np.cumsum(values))
        return np.asarray(until[high] - until[low])

    windows["own_first_total_s"] = sums(seconds)
    is_used = high > low
    low = np.where(is_used, np.minimum(low, high - least).clip(0), low)
    high = np.where(is_used, np.maximum(high, min(least, len(ticks))), high)
    windows["first_tokens"], windows["first_total_s"] = high - low, sums(seconds)
    if slo.percentile and slo.first_token:
        windows["slow_first_tokens"] = sums((seconds > slo.first_token).astype(float))
        windows["first_percentile_s"] = _percentiles(seconds, low, high, slo.percentile / 100)


@compiled
def _percentiles(values: Any, low: Any, high: Any, share: float) -> Any:
    found = np.zeros(len(low))
    for row in range(len(low)):
        count = high[row] - low[row]
        if count:
            place = max(0, int(np.ceil(share * count - 1e-9)) - 1)
            found[row] = np.partition(values[low[row] : high[row]], place)[place]
    return found
