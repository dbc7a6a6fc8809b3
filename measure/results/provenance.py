"""What provenances say of their results: what was forced, and what differs between them."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.caveats import EngineKind
from kvfill.measure.results.models import Provenance

# These differ between two runs of one configuration.
INCIDENTAL = {"date", "strategy_reason"}


def forcing_caveats(provenance: Provenance) -> Iterator[Caveat]:
    if forced := provenance.forced_acceptance_length:
        yield EngineKind.FORCED_ACCEPTANCE(length=forced)
    if provenance.dummy_weights and provenance.forced_routing == "uniform_random":
        yield EngineKind.EVEN_ROUTING()
    elif routing := provenance.forced_routing:
        yield EngineKind.FORCED_ROUTING(routing=routing)
    elif provenance.dummy_weights and provenance.has_experts:
        yield EngineKind.MEANINGLESS_ROUTING()


def differing(provenances: Sequence[Provenance]) -> dict[str, list[Any]]:
    fields = [each.model_dump(exclude=INCIDENTAL) for each in provenances]
    columns = {name: [each[name] for each in fields] for name in fields[0]}
    return {name: row for name, row in columns.items() if row.count(row[0]) < len(row)}
