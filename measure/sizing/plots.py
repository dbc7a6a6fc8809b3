"""The trace over time, and how each trial went."""

from collections.abc import Callable
from typing import NamedTuple

from matplotlib.axes import Axes

from kvfill.measure.results.canvas import new_axes
from kvfill.measure.sizing.result import Moment, SizeResult, TrafficSummary, Trial
from kvfill.text import counted

# Each unit of time, its seconds, and the longest trace that is drawn in it.
UNITS = (("seconds", 1, 600), ("minutes", 60, 3 * 3600), ("hours", 3600, float("inf")))


class Curve(NamedTuple):
    caption: str
    label: str
    value: Callable[[Moment], float | None]
    floor: float = 0  # It is drawn only if it rises above this.


TPOT = Curve("The mean time for a token in each trial", "ms", lambda moment: moment.tpot_ms)
CURVES = (
    TPOT,
    Curve("Requests that decode", "requests", lambda moment: moment.decoding),
    # One that has just been sent is no queue.
    Curve("Requests that wait for their first token", "requests", lambda m: m.waiting, floor=1),
    Curve(
        "The KV cache in use",
        "percent",
        lambda moment: None if moment.cache_usage is None else 100 * moment.cache_usage,
    ),
)


def traffic_plot(traffic: TrafficSummary) -> dict[str, Axes]:
    name, unit = next((name, unit) for name, unit, most in UNITS if traffic.seconds <= most)
    axes = new_axes(f"{name} into the trace", "load, in thousands of context tokens")
    for label, loads, alpha in (("peak", traffic.peak_loads, 0.3), ("mean", traffic.mean_loads, 1)):
        edges = [traffic.seconds / unit * n / max(1, len(loads)) for n in range(len(loads) + 1)]
        values = [load / 1000 for load in loads]
        axes.stairs(values, edges, fill=True, color="C0", alpha=alpha, label=label)
    start, stop = traffic.window_start_s, traffic.window_start_s + traffic.window_s
    # Its edge keeps a minute of a week in sight.
    axes.axvspan(start / unit, stop / unit, color="#ffcc99", lw=1.5, zorder=0.5, label="window")
    axes.legend(fontsize="small")
    return {"The trace's load on a decoder, and its busiest window": axes}


def trial_plots(result: SizeResult) -> dict[str, Axes]:
    plots = {}
    for curve in CURVES:
        moments = (moment for trial in result.trials for moment in trial.moments)
        if all((curve.value(moment) or 0) <= curve.floor for moment in moments):
            continue
        axes = plots[curve.caption] = new_axes("seconds into the window", curve.label)
        for number, trial in enumerate(result.trials, 1):
            values = [curve.value(moment) for moment in trial.moments]
            axes.plot(
                [moment.time_s for moment in trial.moments],
                [float("nan") if value is None else value for value in values],
                linestyle="-" if trial.passed else "--",
                label=_name(number, trial),
            )
        if curve is TPOT:
            axes.axhline(result.provenance.max_tpot_ms, color="0.3", linestyle=":", label="target")
        axes.set_ylim(bottom=0)
        axes.locator_params("y", integer=True)
        axes.legend(fontsize="small")
    return plots


def _name(number: int, trial: Trial) -> str:
    more = f", x{trial.traffic_multiple:.3g}" if trial.traffic_multiple != 1 else ""
    outcome = " (void)" if trial.void else "" if trial.passed else " (failed)"
    return f"{number}: {counted(trial.replicas, 'replica')}{more}{outcome}"
