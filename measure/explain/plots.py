"""A step's time in parts, as a stacked bar for each point."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from kvfill.measure.explain.report import Explained, order_of, rate_in_words, words_for
from kvfill.measure.explain.result import Part
from kvfill.measure.results.canvas import Plots, label_of, new_axes
from kvfill.measure.results.layout import evenly

CAPTION = "Where a step's time goes, and how fast it moves its bytes"
MAX_BARS = 24
COLORS: dict[str, str] = {
    Part.ATTENTION: "#0072b2",
    Part.MATRIX_PRODUCTS: "#e69f00",
    Part.EXPERTS: "#009e73",
    Part.NORMS: "#56b4e9",
    Part.COMMUNICATION: "#d55e00",
    Part.SAMPLING: "#cc79a7",
    Part.OTHER: "#777777",
    Part.IDLE: "#dddddd",
}


def explanation_plot(sweeps: Mapping[str, Sequence[Explained]]) -> Plots:
    """The configurations of one point lie side by side."""
    found = [
        (name, row, row.explanation)
        for name, rows in sweeps.items()
        for row in rows
        if row.explanation.parts_ms
    ]
    if not found:
        return Plots({}, [])
    found.sort(key=lambda bar: bar[1][:3])
    bars = evenly(found, MAX_BARS)
    axes = new_axes("time in a step (ms)", "context \N{MULTIPLICATION SIGN} batch")
    axes.grid(False, axis="y")
    places, ends = range(len(bars)), [0.0] * len(bars)
    parts = {part for _, _, each in bars for part, ms in each.parts_ms.items() if ms}
    legend = {}
    for part in sorted(parts, key=lambda part: (order_of(part), part)):
        times = [each.parts_ms.get(part, 0.0) for _, _, each in bars]
        drawn = axes.barh(places, times, 0.7, ends, color=COLORS.get(part, "#333333"))
        legend[label_of(words_for(part).name)] = drawn.patches[0]
        ends = [end + ms for end, ms in zip(ends, times, strict=True)]
    labels = [
        (f"{label_of(name)}, " if len(sweeps) > 1 else "")
        + f"{label_of(point.mix or point.context)} \N{MULTIPLICATION SIGN} {point.batch}"
        for name, point, _ in bars
    ]
    axes.set_yticks(places, labels, fontsize="small")
    axes.set_ylim(len(bars) - 0.4, -0.6)
    for place, (_, _, each) in enumerate(bars):
        if rate := rate_in_words(each):
            beside = axes.get_yaxis_transform()
            axes.text(1.01, place, rate, transform=beside, va="center", fontsize="small")
    assert isinstance(axes.figure, Figure)
    axes.figure.set_figheight(max(2.4, 1.5 + 0.22 * len(bars)))
    axes.figure.legend(
        list(legend.values()),
        list(legend),
        loc="outside lower center",
        ncols=3,
        fontsize="small",
        frameon=False,
    )
    hidden = len(found) - len(bars)
    left_out = [f"From the plot of a step's parts, {hidden} of the {len(found)} points."]
    return Plots({CAPTION: axes}, left_out if hidden else [])
