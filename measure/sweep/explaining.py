"""Adds explanations to a sweep, once all of it is timed.

A profiler can slow a GPU's launches even after it has stopped. And whatever then becomes of the
engine, the points have been saved.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from kvfill.measure.caveats import Caveat
from kvfill.measure.explain.caveats import ExplanationKind
from kvfill.measure.explain.result import Explanation
from kvfill.measure.inputs.lengths import Mix
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.sweep.checks import of_single_points
from kvfill.measure.sweep.result import BenchResult, Point

# It takes a point, its mix, and the tokens that each request generated when it was timed.
Explain: TypeAlias = Callable[[Point, Mix, int], tuple[Explanation | None, list[Caveat]]]
UNFINISHED = "kvfill was stopped first"


def with_explanations(
    measured: BenchResult,
    timed: Sequence[tuple[Point, Mix, int]],
    explain: Explain,
    on_progress: OnProgress,
) -> BenchResult:
    result, points = measured, list(measured.points)
    caveats: list[tuple[Point, Caveat]] = []
    for done, (point, mix, output_len) in enumerate(timed):
        name = f"Explaining context {point.mix or point.context}, batch {point.batch}"
        on_progress(Progress(name, done, len(timed), cut_short(result, UNFINISHED)))
        explanation, found = explain(point, mix, output_len)
        points[points.index(point)] = point.model_copy(update={"explanation": explanation})
        caveats += [(point, caveat) for caveat in found]
        result = measured.model_copy(update={"points": list(points)})
        result = result.with_caveats([*measured.caveats, *of_single_points(caveats)])
    return result


def awaits_explaining(result: BenchResult) -> bool:
    return bool(result.complete) and not all(point.explanation for point in result.points)


def cut_short(result: BenchResult, why: str) -> BenchResult:
    """What stands if explaining goes no further."""
    ended = ExplanationKind.ENDED_WHILE_EXPLAINING(why=why.partition("\n")[0].rstrip("."))
    return result.with_caveats([*(c for c in result.caveats if c.kind != ended.kind), ended])
