"""The plots in the HTML reports, drawn from the same data as the JSON."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = Mapping[str, Any]


def sweep_plots(points: Sequence[Row]) -> dict[str, Figure]:
    if not points:
        return {}
    steps, axes = _figure("context (tokens)", "median step time (ms)")
    for batch, line in _lines(points, "batch", "context"):
        axes.plot(*_columns(line, "context", "step_ms_median"), "o-", label=f"batch {batch}")
    _finish(axes)

    throughput, axes = _figure("tokens/s for each user", "tokens/s in all")
    for context, line in _lines(points, "context", "batch"):
        speeds, totals = _columns(line, "tokens_per_s_per_user", "tokens_per_s")
        axes.plot(speeds, totals, "o-", label=f"context {context}")
        for point, speed, total in zip(line, speeds, totals, strict=True):
            axes.annotate(str(point["batch"]), (speed, total), (5, 4), textcoords="offset points")
    _finish(axes)
    return {
        "Step time against context": steps,
        "Throughput against speed for each user, labelled by batch": throughput,
    }


def comparison_plots(runs: Mapping[str, Row], tolerance: float) -> dict[str, Figure]:
    fills = {name: run for name, run in runs.items() if run["tpot_change"]}
    change, axes = _figure("time per output token against real prefill (%)", "")
    axes.axvspan(-100 * tolerance, 100 * tolerance, color="#e4f2e4")
    axes.axvline(0, color="gray", linewidth=1)
    for row, run in enumerate(fills.values()):
        low, middle, high = (100 * run["tpot_change"][key] for key in ("low", "estimate", "high"))
        axes.errorbar(middle, row, xerr=[[middle - low], [high - middle]], fmt="oC0", capsize=4)
    _name_rows(axes, list(fills))

    first_token, axes = _figure("time to first token (ms)", "")
    bars = axes.barh(range(len(runs)), [run["ttft_ms"] for run in runs.values()])
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.margins(x=0.15)
    _name_rows(axes, list(runs))
    return {
        "Decode speed: 95% intervals, and the tolerance in green": change,
        "Time to first token": first_token,
    }


def _figure(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.6, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(alpha=0.3)
    return figure, axes


def _finish(axes: Axes) -> None:
    axes.set(xlim=(0, axes.dataLim.x1 * 1.1), ylim=(0, axes.dataLim.y1 * 1.1))
    # Beside the axes, since a search adds a line for every batch that it tries.
    columns = 1 + len(axes.lines) // 16
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", ncols=columns)


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _lines(points: Sequence[Row], line_key: str, order_key: str) -> list[tuple[int, list[Row]]]:
    lines = defaultdict(list)
    for point in sorted(points, key=lambda point: point[order_key]):
        lines[point[line_key]].append(point)
    return sorted(lines.items())


def _columns(rows: Sequence[Row], *keys: str) -> list[list[float]]:
    return [[row[key] for row in rows] for key in keys]
