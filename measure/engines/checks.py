"""Finds the caveats that a sweep's points and a sizing's trials have in common."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple

from kvfill.measure.caveats import Caveat, Place
from kvfill.measure.engines.caveats import EngineKind
from kvfill.measure.engines.http.caveats import ServerKind
from kvfill.measure.results.models import Provenance

# How far the measured acceptance length may be from a forced one.
FORCED_TOLERANCE = 0.1
# A front end that keeps up delivers steps no further apart than this many times the engine's.
LAG = 1.1
ON_PASSAGES = ("stitched", "exact+stitched")


class Decoded(NamedTuple, Generic[Place]):
    """A point or a trial."""

    place: Place
    batch: int
    mean_ms: float | None
    engine_step_ms: float | None
    acceptance_length: float | None
    fidelity: str | None
    prefilled_tokens: int

    @property
    def step_ms(self) -> float:
        """As its users saw it."""
        return (self.mean_ms or 0) * (self.acceptance_length or 1)


def of_decoding(
    decoded: Sequence[Decoded[Place]],
    provenance: Provenance,
    named: Callable[[Sequence[Place]], str],
) -> Iterator[Caveat]:
    def places(some: Sequence[Decoded[Place]]) -> str:
        return named([each.place for each in some])

    for each in decoded:
        if each.prefilled_tokens:
            name = places([each])
            yield EngineKind.PREFILLED(
                name=name[0].upper() + name[1:], tokens=each.prefilled_tokens
            )
    lagging = [each for each in decoded if each.step_ms > LAG * (each.engine_step_ms or math.inf)]
    if lagging:
        last = lagging[-1]
        yield ServerKind.SLOW_FRONT_END(
            points=places(lagging), batch=last.batch, seen=last.step_ms, engine=last.engine_step_ms
        )
    drafted = [each for each in decoded if each.acceptance_length]
    forced = provenance.forced_acceptance_length
    if forced:
        off = [
            d for d in drafted if abs((d.acceptance_length or 1) / forced - 1) > FORCED_TOLERANCE
        ]
        if off:
            yield EngineKind.NOT_AS_FORCED(length=forced, points=places(off))
    else:
        if any(each.fidelity in ON_PASSAGES for each in drafted):
            yield EngineKind.ACCEPTANCE_OF_PASSAGES()
        # A real prefill is no better here, since made-up prompts are random tokens.
        unreal = [each for each in drafted if each.fidelity not in ("exact", *ON_PASSAGES)]
        if unreal:
            yield EngineKind.UNREAL_ACCEPTANCE(points=places(unreal))
    yield from forcing_caveats(provenance)


def forcing_caveats(provenance: Provenance) -> Iterator[Caveat]:
    if forced := provenance.forced_acceptance_length:
        yield EngineKind.FORCED_ACCEPTANCE(length=forced)
    if provenance.dummy_weights and provenance.forced_routing == "uniform_random":
        yield EngineKind.EVEN_ROUTING()
    elif routing := provenance.forced_routing:
        yield EngineKind.FORCED_ROUTING(routing=routing)
    elif provenance.dummy_weights and provenance.has_experts:
        yield EngineKind.MEANINGLESS_ROUTING()
