"""Finds the caveats of a sweep."""

import math
from collections.abc import Iterator, Sequence

from kvfill.measure.caveats import Caveat, of_places
from kvfill.measure.engines.caveats import EngineKind
from kvfill.measure.engines.checks import Decoded, of_decoding
from kvfill.measure.results.intervals import steps_for
from kvfill.measure.sweep.caveats import TimingKind
from kvfill.measure.sweep.result import BenchProvenance, MaxBatch, Point
from kvfill.measure.sweep.target import mean_differs
from kvfill.text import counted

# A run with fewer timed steps has had no warm-up to speak of.
MIN_STEPS = 3
# A figure whose 95% interval reaches further than this is noisy, unless a precision was given.
NOISY_PERCENT = 10


def of_single_points(found: Sequence[tuple[Point, Caveat]]) -> Iterator[Caveat]:
    return of_places(found, _named)


def of_points(
    points: Sequence[Point], provenance: BenchProvenance, slow_client: Sequence[Point]
) -> Iterator[Caveat]:
    """At the points of `slow_client`, a lag is not the front end's."""
    shortened = {point.requested_context: point.mix or point.context for point in points}
    for asked, context in shortened.items():
        if asked:
            yield TimingKind.SHORTENED(
                asked=asked, context=context, output_len=provenance.output_len
            )
    for point in points:
        name = f"Context {point.mix or point.context}, batch {point.batch}"
        if point.preemptions:
            preemptions = counted(point.preemptions, "preemption")
            yield EngineKind.PREEMPTED(name=name, preemptions=preemptions)
    if few := [p for p in points if p.timed_steps < MIN_STEPS * len(p.repeat_tpot_ms)]:
        yield TimingKind.FEW_STEPS(least=MIN_STEPS, points=_named(few))
    if percentile := provenance.percentile:
        needed = steps_for(percentile)
        if few := [point for point in points if point.timed_steps < needed]:
            yield TimingKind.FEW_STEPS_FOR_PERCENTILE(
                percentile=percentile, needed=needed, points=_named(few)
            )
    yield from of_noise(points, provenance, "measure on a quieter machine, or with more --repeats")
    if uneven := [point for point in points if mean_differs(point)]:
        worst = max(uneven, key=lambda point: abs(math.log(point.mean_ms / point.tpot_ms)))
        yield TimingKind.UNEVEN_STEPS(
            points=_named(uneven), batch=worst.batch, mean=worst.mean_ms, tpot=worst.tpot_ms
        )
    decoded = [
        Decoded(
            point,
            point.batch,
            point.mean_ms,
            None if point in slow_client else point.engine_step_ms,
            point.acceptance_length,
            point.fidelity,
            point.prefilled_tokens,
        )
        for point in points
    ]
    yield from of_decoding(decoded, provenance, _named)


def of_search(
    found: MaxBatch, misses: Sequence[int], untimed: str | None, provenance: BenchProvenance
) -> Iterator[Caveat]:
    """`untimed` is why the next larger batch could not be timed, if that ended the search."""
    context = found.mix or found.context
    if untimed:
        yield TimingKind.LIMIT_NOT_SHOWN(context=context, batch=found.batch, why=untimed)
    else:
        yield from of_open_range(found, "More --repeats")
    if smaller := [batch for batch in misses if batch < found.batch]:
        yield TimingKind.SMALLER_BATCH_MISSES(context=context, batch=found.batch, miss=smaller[-1])


def of_noise(points: Sequence[Point], provenance: BenchProvenance, remedy: str) -> Iterator[Caveat]:
    if noisy := [point for point in points if point.noisy]:
        limit = provenance.precision or NOISY_PERCENT
        yield TimingKind.NOISY(points=_named(noisy), limit=limit, remedy=remedy)


def of_open_range(found: MaxBatch, remedy: str) -> Iterator[Caveat]:
    low, high = found.batch_low or 0, found.batch_high or 0
    if max(found.batch - low, high - found.batch) > found.batch * NOISY_PERCENT / 100:
        context = found.mix or found.context
        yield TimingKind.UNCERTAIN_ANSWER(context=context, low=low, high=high, remedy=remedy)


def _named(points: Sequence[Point]) -> str:
    if len(points) > 2:
        return f"{len(points)} points"
    return " and ".join(f"context {p.mix or p.context}, batch {p.batch}" for p in points)
