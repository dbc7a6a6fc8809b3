"""The pool over the whole trace, the next questions, and how each trial went."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from kvfill.measure.results.canvas import new_axes
from kvfill.measure.results.layout import evenly
from kvfill.measure.sizing.result import (
    Estimates,
    Moment,
    PoolEstimate,
    SizeProvenance,
    SizeResult,
    TrafficSummary,
    Trial,
)
from kvfill.measure.sizing.words import first_statistic_of, statistic_of
from kvfill.text import counted

# Each unit of time, its seconds, and the longest trace that is drawn in it.
UNITS = (("seconds", 1, 600), ("minutes", 60, 3 * 3600), ("hours", 3600, float("inf")))
NONE = float("nan")
# A percentile of first tokens can take dozens of trials, and a plot has no room to name them all.
MOST_NAMED = 10
SHORT = {"target": "slow", "first_token": "late"}


class Curve(NamedTuple):
    caption: str
    label: str
    value: Callable[[Moment], float | None]
    floor: float = 0  # It is drawn only if it rises above this.


CURVES = (
    Curve("Measured: requests that decode", "requests", lambda moment: moment.decoding),
    # One that has just been sent is no queue.
    Curve("Measured: requests that wait", "requests", lambda moment: moment.waiting, floor=1),
    Curve(
        "The KV cache in use in each trial",
        "percent",
        lambda moment: None if moment.cache_usage is None else 100 * moment.cache_usage,
    ),
)


class Held(NamedTuple):
    """A statistic that is held to a target."""

    name: str
    target_ms: float
    of_a_pool: Callable[[PoolEstimate], list[float | None]]
    # As measured, as forecast, and the forecast for the whole pool.
    of_a_trial: Callable[[Trial], tuple[float | None, ...]]


def _held(provenance: SizeProvenance) -> Iterator[Held]:
    if target := provenance.max_tpot_ms:
        yield Held(
            statistic_of(provenance),
            target,
            lambda pool: pool.each_held_ms,
            lambda trial: (trial.held_ms, trial.forecast_ms, trial.pool_ms),
        )
    if target := provenance.max_ttft_ms:
        yield Held(
            f"{first_statistic_of(provenance)} time to the first token",
            target,
            lambda pool: pool.each_ttft_ms,
            lambda trial: (trial.held_ttft_ms, trial.forecast_ttft_ms, trial.pool_ttft_ms),
        )


def plots_of(result: SizeResult) -> dict[str, Axes]:
    """Of one pool."""
    estimates, name, plots = result.estimates, statistic_of(result.provenance), {}
    for each in _held(result.provenance):
        if estimates:
            caption = f"Estimated: the pool's {each.name} in its windows"
            plots[caption] = _pool_plot(result, estimates, each)
        if result.trials:
            plots[f"Measured: each trial's {each.name}"] = _trials_plot(result, each)
    if estimates and len(estimates.by_hour) > 1:
        plots["Estimated: replicas for each hour"] = _hours_plot(result.traffic, estimates)
    if estimates and estimates.by_target:
        what = "cost" if result.cost_per_hour else "replicas"
        plots[f"Estimated: the {what} against the target"] = _targets_plot(result, estimates)
    plots["The trace's load, and its hardest window"] = _load_plot(result.traffic)
    moments = [moment for trial in result.trials for moment in trial.moments]
    held = Curve(f"Measured: the {name} in the course of each trial", "ms", lambda m: m.held_ms)
    for curve in (held, *CURVES):
        if any((curve.value(moment) or 0) > curve.floor for moment in moments):
            plots[curve.caption] = _curves_plot(result, curve, curve is held)
    return plots


def _over_the_trace(traffic: TrafficSummary, label: str) -> tuple[Axes, Callable[[float], float]]:
    """The axes, and where on them a time of the trace lies."""
    began = traffic.began_at
    if began is None:
        name, unit = next((name, unit) for name, unit, most in UNITS if traffic.seconds <= most)
        return new_axes(f"{name} into the trace", label), lambda seconds: seconds / unit
    axes, locator = new_axes(began.tzname() or "", label), AutoDateLocator(minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    zero = float(date2num(began.replace(tzinfo=None)))  # type: ignore[no-untyped-call]
    return axes, lambda seconds: zero + timedelta(seconds=seconds) / timedelta(days=1)


def _edges(traffic: TrafficSummary, values: Sequence[Any]) -> list[float]:
    return [traffic.seconds * at / max(1, len(values)) for at in range(len(values) + 1)]


def _finished(axes: Axes, target_ms: float | None = None) -> Axes:
    if target_ms:
        axes.axhline(target_ms, color="0.3", linestyle=":", label="target")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.locator_params("y", integer=True)
    if axes.get_legend_handles_labels()[1]:
        axes.legend(fontsize="small")
    return axes


def _pool_plot(result: SizeResult, estimates: Estimates, held: Held) -> Axes:
    axes, place = _over_the_trace(result.traffic, "ms")
    for pool, color in ((estimates.one_replica_down, "C1"), (estimates.pool, "C0")):
        if pool:
            edges = _edges(result.traffic, held.of_a_pool(pool))
            known = [(at, ms) for at, ms in zip(edges, held.of_a_pool(pool), strict=False) if ms]
            times, values = [place(at) for at, _ in known], [ms for _, ms in known]
            axes.plot(times, values, ".", color=color, label=counted(pool.replicas, "replica"))
    axes.set_xlim(place(0), place(result.traffic.seconds))
    return _finished(axes, held.target_ms)


def _trials_plot(result: SizeResult, held: Held) -> Axes:
    """A trial that failed by something other than its time says so."""
    axes, trials = new_axes("trial, and its replicas", "ms"), result.trials
    colors = ["0.75" if trial.void else "C0" if trial.passed else "C3" for trial in trials]
    measured, forecasts, of_pools = zip(*map(held.of_a_trial, trials), strict=True)
    bars = axes.bar(range(len(trials)), [ms or 0 for ms in measured], 0.6, color=colors)
    outcomes = [
        "void" if t.void else "\n".join(SHORT.get(each, each) for each in t.failures) or "passed"
        for t in trials
    ]
    if len(trials) <= MOST_NAMED:
        axes.bar_label(
            bars, outcomes, label_type="center", color="white", fontsize="small", rotation=90
        )
    if any(forecasts):
        axes.plot([ms or NONE for ms in forecasts], "kD", ms=5, label="forecast")
    if any(of_pools) and any(trial.replicas > 1 for trial in trials):
        places = [place + 0.4 for place in range(len(trials))]
        axes.plot(places, [ms or NONE for ms in of_pools], "<", color="C1", label="the whole pool")
    named = evenly(list(range(len(trials))), MOST_NAMED)
    names = [f"{at + 1}\n{_pool_of(trials[at], str(trials[at].replicas))}" for at in named]
    axes.set_xticks(named, [name.replace(", ", "\n") for name in names])
    axes.set_xlim(-1, 1.3 * len(trials) + 0.5)  # with room for the legend
    return _finished(axes, held.target_ms)


def _hours_plot(traffic: TrafficSummary, estimates: Estimates) -> Axes:
    axes, place = _over_the_trace(traffic, "replicas")
    starts = [hour.start_s or 0 for hour in estimates.by_hour]
    edges = [place(start) for start in (*starts, starts[-1] + 3600)]
    axes.stairs([hour.replicas or 0 for hour in estimates.by_hour], edges, fill=True)
    return _finished(axes)


def _targets_plot(result: SizeResult, estimates: Estimates) -> Axes:
    cost = result.cost_per_hour
    unit = "a token" if result.provenance.max_tpot_ms else "to the first token"
    both = ", with the first token's in proportion" if result.provenance.role == "both" else ""
    axes = new_axes(f"target, in ms {unit}{both}", "cost an hour" if cost else "replicas")
    each = cost / (result.replicas or 1) if cost else 1
    known = [
        (x.max_tpot_ms or x.max_ttft_ms or 0, x.replicas) for x in estimates.by_target if x.replicas
    ]
    axes.plot([ms for ms, _ in known], [replicas * each for _, replicas in known], "o-")
    for ms, replicas in known if cost else ():
        place = ms, replicas * each
        axes.annotate(
            counted(replicas, "replica"),
            place,
            (4, 6),
            textcoords="offset points",
            fontsize="small",
        )
    axes.set_xticks([ms for ms, _ in known])
    axes.margins(x=0.15, y=0.15)
    return _finished(axes)


def _load_plot(traffic: TrafficSummary) -> Axes:
    axes, place = _over_the_trace(traffic, "load, in thousands of context tokens")
    for label, loads, alpha in (("peak", traffic.peak_loads, 0.3), ("mean", traffic.mean_loads, 1)):
        edges, values = list(map(place, _edges(traffic, loads))), [load / 1000 for load in loads]
        axes.stairs(values, edges, fill=True, color="C0", alpha=alpha, label=label)
    start, stop = traffic.window_start_s, traffic.window_start_s + traffic.window_s
    # Its edge keeps a minute of a week in sight.
    axes.axvspan(place(start), place(stop), color="#ffcc99", lw=1.5, zorder=0.5, label="window")
    return _finished(axes)


def _curves_plot(result: SizeResult, curve: Curve, has_the_target: bool) -> Axes:
    axes = new_axes("seconds into the window", curve.label)
    for number, trial in evenly(list(enumerate(result.trials, 1)), MOST_NAMED):
        values = [curve.value(moment) for moment in trial.moments]
        outcome = " (void)" if trial.void else "" if trial.passed else " (failed)"
        axes.plot(
            [moment.time_s for moment in trial.moments],
            [NONE if value is None else value for value in values],
            linestyle="-" if trial.passed else "--",
            label=f"{number}: {_pool_of(trial, counted(trial.replicas, 'replica'))}{outcome}",
        )
    return _finished(axes, result.provenance.max_tpot_ms if has_the_target else None)


def _pool_of(trial: Trial, replicas: str) -> str:
    return f"{replicas}, x{trial.traffic_multiple:.3g}" if trial.traffic_multiple != 1 else replicas
