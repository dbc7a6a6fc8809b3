"""Finds the caveats of a sweep."""

import math
from collections.abc import Iterator, Sequence

from kvfill.measure.caveats import Caveat
from kvfill.measure.config import NOISY_PERCENT
from kvfill.measure.engines.http.caveats import ServerKind
from kvfill.measure.fills.caveats import FillKind
from kvfill.measure.results.models import BenchProvenance, MaxBatch, Point
from kvfill.measure.results.provenance import forcing_caveats
from kvfill.measure.sweep.caveats import TimingKind
from kvfill.measure.sweep.target import mean_differs, mean_ms
from kvfill.text import counted

# A run with fewer timed steps has had no warm-up to speak of.
MIN_STEPS = 3
# How far the measured acceptance length may be from a forced one.
FORCED_TOLERANCE = 0.1
# A percentile needs this many steps on its far side.
STEPS_BEYOND = 2
# A front end that keeps up delivers steps no further apart than this many times the engine's.
LAG = 1.1
ON_PASSAGES = ("stitched", "exact+stitched")


def steps_for(percentile: float) -> int:
    return math.ceil(round(STEPS_BEYOND * 100 / min(percentile, 100 - percentile), 6))


def of_single_points(found: Sequence[tuple[Point, Caveat]]) -> Iterator[Caveat]:
    """One caveat of each kind, in the words of the last point that has it."""
    for kind in dict.fromkeys(caveat.kind for _, caveat in found):
        *others, (point, caveat) = [each for each in found if each[1].kind == kind]
        also = f" Likewise at {_named([other for other, _ in others])}." if others else ""
        yield Caveat(kind=kind, message=f"At {_named([point])}, {caveat.message}.{also}")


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
        if point.prefilled_tokens:
            yield FillKind.PREFILLED(name=name, tokens=point.prefilled_tokens)
        if point.preemptions:
            preemptions = counted(point.preemptions, "preemption")
            yield TimingKind.PREEMPTED(name=name, preemptions=preemptions)
    if few := [p for p in points if p.timed_steps < MIN_STEPS * len(p.repeat_tpot_ms)]:
        yield TimingKind.FEW_STEPS(least=MIN_STEPS, points=_named(few))
    if percentile := provenance.percentile:
        needed = steps_for(percentile)
        if few := [point for point in points if point.timed_steps < needed]:
            yield TimingKind.FEW_STEPS_FOR_PERCENTILE(
                percentile=percentile, needed=needed, points=_named(few)
            )
    remedy = "raise --output-len" if provenance.precision else "--precision repeats until it is"
    yield from of_noise(points, provenance, remedy)
    if uneven := [point for point in points if mean_differs(point)]:
        worst = max(uneven, key=lambda point: abs(math.log(mean_ms(point) / point.tpot_ms)))
        yield TimingKind.UNEVEN_STEPS(
            points=_named(uneven), batch=worst.batch, mean=mean_ms(worst), tpot=worst.tpot_ms
        )
    yield from _of_front_end([point for point in points if point not in slow_client])
    yield from _of_acceptance(points, provenance.forced_acceptance_length)
    yield from forcing_caveats(provenance)


def of_search(
    found: MaxBatch, misses: Sequence[int], untimed: str | None, provenance: BenchProvenance
) -> Iterator[Caveat]:
    """`untimed` is why the next larger batch could not be timed, if that ended the search."""
    context = found.mix or found.context
    if untimed:
        yield TimingKind.LIMIT_NOT_SHOWN(context=context, batch=found.batch, why=untimed)
    else:
        remedy = "More --repeats" if provenance.percentile else "A small --precision"
        yield from of_open_range(found, remedy)
    if smaller := [batch for batch in misses if batch < found.batch]:
        yield TimingKind.SMALLER_BATCH_MISSES(context=context, batch=found.batch, miss=smaller[-1])


def of_noise(points: Sequence[Point], provenance: BenchProvenance, remedy: str) -> Iterator[Caveat]:
    if noisy := [point for point in points if point.noisy]:
        limit = provenance.precision or NOISY_PERCENT
        yield TimingKind.NOISY(points=_named(noisy), limit=limit, remedy=remedy)


def of_open_range(found: MaxBatch, remedy: str) -> Iterator[Caveat]:
    if (low := found.batch_low) != (high := found.batch_high):
        context = found.mix or found.context
        yield TimingKind.UNCERTAIN_ANSWER(context=context, low=low, high=high, remedy=remedy)


def _of_front_end(points: Sequence[Point]) -> Iterator[Caveat]:
    lagging = [
        (point, seen)
        for point in points
        if point.engine_step_ms
        and (seen := mean_ms(point) * (point.acceptance_length or 1)) > LAG * point.engine_step_ms
    ]
    if lagging:
        point, seen = lagging[-1]
        where = _named([point for point, _ in lagging])
        yield ServerKind.SLOW_FRONT_END(
            points=where, batch=point.batch, seen=seen, engine=point.engine_step_ms
        )


def _of_acceptance(points: Sequence[Point], forced: float | None) -> Iterator[Caveat]:
    lengths = [(point, point.acceptance_length) for point in points if point.acceptance_length]
    if forced:
        if off := [p for p, length in lengths if abs(length / forced - 1) > FORCED_TOLERANCE]:
            yield TimingKind.NOT_AS_FORCED(length=forced, points=_named(off))
        return
    if any(point.fidelity in ON_PASSAGES for point, _ in lengths):
        yield TimingKind.ACCEPTANCE_OF_PASSAGES()
    # A real prefill is no better here, since a sweep's own prompts are random tokens.
    if unreal := [p for p, _ in lengths if p.fidelity not in ("exact", *ON_PASSAGES)]:
        yield TimingKind.UNREAL_ACCEPTANCE(points=_named(unreal))


def _named(points: Sequence[Point]) -> str:
    if len(points) > 2:
        return f"{len(points)} points"
    return " and ".join(f"context {p.mix or p.context}, batch {p.batch}" for p in points)
