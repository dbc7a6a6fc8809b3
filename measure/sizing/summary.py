"""The traffic in figures, which are the same for every server: a token takes the target's time."""

import numpy as np

from kvfill.measure.inputs.arrivals import Arrivals
from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.sizing.result import TrafficSummary

PLOTTED_POINTS = 240
# So that short requests show in the plot of the load too. No answer depends on it.
STEP_TOKENS = 1024


def summary_of(
    arrivals: Arrivals, pace: float, window: float, start: float, seconds: float
) -> TrafficSummary:
    """Its rates are those of the `seconds` from `start` on, and its window's too, for now."""
    times = np.ascontiguousarray(arrivals["time"])
    counted = arrivals[np.searchsorted(times, start) :]
    outputs = counted["output_len"]
    ends = times + arrivals["output_len"] * pace
    order = np.argsort(ends)
    contexts = arrivals["prompt_len"] + arrivals["output_len"] // 2 + STEP_TOKENS
    ends, ending = ends[order], contexts[order]
    del order
    edges = np.linspace(0, ends[-1], PLOTTED_POINTS + 1)
    work = _work_until(edges, times, contexts) - _work_until(edges, ends, ending)
    means = np.diff(work) / np.diff(edges)
    freed, taken = (
        np.append(0, np.cumsum(ending, dtype=np.int64)),
        np.cumsum(contexts, dtype=np.int64),
    )
    peaks, most = means.copy(), 1
    firsts = np.searchsorted(times, edges)
    for point in np.flatnonzero(np.diff(firsts)):
        rows = np.arange(firsts[point], firsts[point + 1])
        ended = np.searchsorted(ends, times[rows], "right")
        peaks[point] = max(peaks[point], (taken[rows] - freed[ended]).max())
        most = max(most, int((rows + 1 - ended).max()))
    return TrafficSummary(
        requests=len(outputs),
        seconds=ends[-1],
        requests_per_s=len(outputs) / seconds,
        tokens_per_s=outputs.sum() / seconds,
        prompt_tokens_per_s=counted["prompt_len"].sum() / seconds,
        window_start_s=start,
        window_s=min(window, ends[-1] - start),
        window_requests_per_s=len(outputs) / seconds,
        window_tokens_per_s=outputs.sum() / seconds,
        peak_requests=most,
        mean_loads=means.round().tolist(),
        peak_loads=peaks.round().tolist(),
    )


def with_window(
    summary: TrafficSummary, near: Arrivals, pace: float, start: float
) -> TrafficSummary:
    """`near` has all the requests that decode in it."""
    ends = near["time"] + near["output_len"] * pace
    decoding = np.minimum(ends, start + summary.window_s) - np.maximum(near["time"], start)
    tokens = decoding.clip(0) / pace
    seconds = min(summary.window_s, summary.requests / summary.requests_per_s)
    figures = {
        "window_requests_per_s": float((tokens / near["output_len"]).sum() / seconds),
        "window_tokens_per_s": float(tokens.sum() / seconds),
    }
    return summary.model_copy(update={"window_start_s": start, **(figures if tokens.any() else {})})


def _work_until(edges: Floats, times: Floats, weights: Floats) -> Floats:
    """The integral up to each edge of the weights whose times, which are in order, have come."""
    rows = np.searchsorted(times, edges)
    parts = [slice(first, last) for first, last in zip([0, *rows], rows, strict=False)]
    totals = np.cumsum([weights[part].sum(dtype=np.float64) for part in parts])
    work: Floats = totals * edges - np.cumsum([weights[part] @ times[part] for part in parts])
    return work
