"""The plots of one or several sweeps, by their captions.

One sweep has a line for each context. Several have a plot for each context, with a line for each.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from kvfill.measure.results.canvas import Plots, label_of, new_axes
from kvfill.measure.results.layout import evenly
from kvfill.measure.results.models import Target
from kvfill.measure.sweep.result import BenchResult, Point, Sweeps, by_series

MAX_PANELS, MAX_LINES = 8, 20
MARKERS = "osD^vPX"
TARGET_COLOR = "#333333"


class Line(NamedTuple):
    name: str
    look: int  # the same for a configuration in every plot
    result: BenchResult
    points: Sequence[Point]

    @property
    def style(self) -> dict[str, Any]:
        marker = MARKERS[self.look % len(MARKERS)]
        return {"color": f"C{self.look % 10}", "marker": marker, "markersize": 4.5}


def sweep_plots(sweeps: Sweeps, target: Target | None) -> Plots:
    plots = Plots({}, [])
    counted = [name for name, result in sweeps.items() if result.provenance.devices]
    if counted and (uncounted := [name for name in sweeps if name not in counted]):
        plots.left_out.append(
            f"The throughput of {', '.join(uncounted)}, whose number of devices is unknown."
        )
    for where, lines in _panels(sweeps, plots.left_out).items():
        plots.drawn[f"Time per output token against batch{where}"] = _against_batch(lines, target)
        if lines := [line for line in lines if line.result.provenance.devices or not counted]:
            caption = f"Throughput against speed for each user{where}"
            plots.drawn[caption] = _throughput(lines, bool(counted), len(sweeps) == 1)
    for where, lines in _context_panels(sweeps):
        plots.drawn[f"Time per output token against context{where}"] = _against_context(lines)
    return plots


def _panels(sweeps: Sweeps, left_out: list[str]) -> dict[str, list[Line]]:
    grouped, looks = by_series(sweeps), list(sweeps)
    most = MAX_LINES if len(sweeps) == 1 else MAX_PANELS
    if len(grouped) > most:
        left_out.append(f"From the plots, {len(grouped) - most} of the {len(grouped)} contexts.")
    chosen = evenly(list(grouped), most)
    if len(sweeps) > 1:
        return {
            f", at {series}": [
                Line(name, looks.index(name), sweeps[name], points)
                for name, points in grouped[series].items()
            ]
            for series in chosen
        }
    lines = [
        Line(str(series), look, sweeps[name], points)
        for look, series in enumerate(chosen)
        for name, points in grouped[series].items()
    ]
    return {"": lines} if lines else {}


def _context_panels(sweeps: Sweeps) -> Iterator[tuple[str, list[Line]]]:
    """Of the batches that were measured at two or more single lengths."""
    by_batch: dict[int, list[Line]] = {}
    for look, (name, result) in enumerate(sweeps.items()):
        points: dict[int, list[Point]] = {}
        for point in sorted(result.points, key=lambda point: point.context):
            if not point.mix:
                points.setdefault(point.batch, []).append(point)
        for batch, line in points.items():
            if len(line) > 1:
                by_batch.setdefault(batch, []).append(Line(name, look, result, line))
    if len(sweeps) > 1:
        most = max(map(len, by_batch.values()), default=0)
        for batch in evenly(sorted(b for b in by_batch if len(by_batch[b]) == most), 2):
            yield f", at batch {batch}", by_batch[batch]
    elif by_batch:
        batches = enumerate(evenly(sorted(by_batch), MAX_PANELS))
        yield "", [by_batch[b][0]._replace(name=f"batch {b}", look=look) for look, b in batches]


def _against_batch(lines: list[Line], target: Target | None) -> Axes:
    axes = new_axes("batch (users)", "TPOT (ms), with its 95% interval")
    legend = {}
    for line in lines:
        legend[_tpot_line(axes, line, [point.batch for point in line.points])] = line.name
        # The target then applies to this, and not to the TPOT.
        if tails := [(p.batch, p.percentile_ms) for p in line.points if p.percentile_ms]:
            axes.plot(*zip(*tails, strict=True), ":x", color=line.style["color"])
    provenances = [line.result.provenance for line in lines]
    for percentile in sorted({each.percentile for each in provenances if each.percentile}):
        legend[axes.plot([], [], ":x", color=TARGET_COLOR)[0]] = f"p{percentile:g}"
    if target:
        rule = axes.axhline(target.ms, color=TARGET_COLOR, linestyle="--", linewidth=1)
        legend[rule] = f"target, {target.ms:g} ms"
    _logarithmic_x(axes, (point.batch for line in lines for point in line.points))
    tops = [p.percentile_ms or p.tpot_ms for line in lines for p in line.points]
    return _finish(axes, legend, max(*tops, target.ms if target else 0))


def _against_context(lines: list[Line]) -> Axes:
    axes = new_axes("context (tokens)", "TPOT (ms), with its 95% interval")
    legend = {
        _tpot_line(axes, line, [point.context for point in line.points]): line.name
        for line in lines
    }
    _logarithmic_x(axes, (point.context for line in lines for point in line.points))
    return _finish(axes, legend, max(point.tpot_ms for line in lines for point in line.points))


def _throughput(lines: list[Line], by_device: bool, with_batches: bool) -> Axes:
    y_label = "tokens/s for each device" if by_device else "tokens/s in all"
    axes = new_axes("tokens/s for each user", y_label)
    legend = {}
    for line in lines:
        batches = {
            (1000 / p.mean_ms, p.tokens_per_s_per_device or p.tokens_per_s): p.batch
            for p in line.points
        }
        best = frontier(batches)
        legend[axes.plot(*zip(*best, strict=True), **line.style)[0]] = line.name
        if beaten := [place for place in batches if place not in best]:
            axes.plot(*zip(*beaten, strict=True), **line.style, linestyle="none", alpha=0.3)
        if with_batches:  # A search ends with many points close together, so only the last.
            text = f"batch {batches[best[-1]]}"
            axes.annotate(text, best[-1], (5, 4), textcoords="offset points", fontsize="small")
    axes.set_xlim(0, axes.dataLim.x1 * 1.15)
    return _finish(axes, legend, axes.dataLim.y1)


def frontier(places: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Those that no other beats on both axes, from right to left."""
    best: list[tuple[float, float]] = []
    for place in sorted(places, reverse=True):
        if not best or place[1] > best[-1][1]:
            best.append(place)
    return best


def _tpot_line(axes: Axes, line: Line, across: list[int]) -> object:
    below = [max(0, p.tpot_ms - (p.tpot_ms_low or p.tpot_ms)) for p in line.points]
    above = [max(0, (p.tpot_ms_high or p.tpot_ms) - p.tpot_ms) for p in line.points]
    times = [point.tpot_ms for point in line.points]
    return axes.errorbar(across, times, [below, above], capsize=2, elinewidth=1, **line.style)[0]


def _logarithmic_x(axes: Axes, values: Iterable[int]) -> None:
    least, *_, most = sorted([*values] * 2)
    axes.set_xscale("log", base=2)
    axes.set_xlim(least / 1.25, most * 1.25)
    if most < 4 * least:
        axes.set_xticks([least, most])
    else:
        axes.xaxis.set_major_locator(LogLocator(2, numticks=12))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda at, _: f"{at:.0f}" if at % 1024 else f"{at / 1024:.0f}k")
    )


def _finish(axes: Axes, legend: dict[Any, str], top: float) -> Axes:
    """One very wide interval runs off the top, and does not flatten the rest."""
    axes.set_ylim(0, 1.08 * min(max(axes.dataLim.y1, top), 1.5 * top))
    labels = list(map(label_of, legend.values()))
    columns = max(1, min(4, 72 // (max(map(len, labels)) + 6)))
    assert isinstance(axes.figure, Figure)
    axes.figure.set_figheight(3.6 + 0.2 * -(-len(labels) // columns))
    axes.figure.legend(
        legend, labels, loc="outside lower center", ncols=columns, fontsize="small", frameon=False
    )
    return axes
