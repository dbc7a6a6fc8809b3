"""The plots of a comparison, by their captions."""

from collections.abc import Mapping

from matplotlib.axes import Axes

from kvfill.measure.comparison.result import CompareResult
from kvfill.measure.results.canvas import label_of, new_axes
from kvfill.measure.results.layout import figure

BAND = "#e4f2e4"
EXPERT_FIELDS = {
    "distinct_experts": "Distinct experts in a layer's step",
    "hottest_expert_load": "Load on the busiest expert",
}


def comparison_plots(result: CompareResult) -> dict[str, Axes]:
    runs, tolerance = result.runs, result.tolerance
    changes = {name: run.tpot_change for name, run in runs.items() if run.tpot_change}
    speed = new_axes("time per output token against real prefill (%)", "")
    _mark_real(speed, 0, 100 * tolerance)
    for row, change in enumerate(changes.values()):
        reach = [[100 * (change.estimate - change.low)], [100 * (change.high - change.estimate)]]
        speed.errorbar(100 * change.estimate, row, xerr=reach, fmt="oC0", capsize=4)
    _name_rows(speed, list(changes))
    plots = {
        "Decode speed: 95% intervals, and the tolerance in green": speed,
        "Time to first token": _bars({name: run.ttft_ms for name, run in runs.items()}, "ms"),
    }
    for field, caption in EXPERT_FIELDS.items():
        values = {name: getattr(run, field) for name, run in runs.items()}
        if real := next(iter(values.values()), None):
            axes = _bars({name: value for name, value in values.items() if value}, "")
            _mark_real(axes, real, real * tolerance)
            plots[f"{caption}: real prefill's as a line, and the tolerance in green"] = axes
    return plots


def _bars(values: Mapping[str, float], unit: str) -> Axes:
    axes = new_axes(unit, "")
    bars = axes.barh(range(len(values)), list(values.values()), height=0.6)
    axes.bar_label(bars, [figure(value) for value in values.values()], padding=3)
    axes.margins(x=0.15)
    _name_rows(axes, list(values))
    return axes


def _mark_real(axes: Axes, value: float, reach: float) -> None:
    axes.axvspan(value - reach, value + reach, color=BAND, zorder=0)
    axes.axvline(value, color="gray", linewidth=1)


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), list(map(label_of, names)))
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
