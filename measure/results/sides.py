"""What qualifies any comparison of two saved results, A and B."""

from collections.abc import Iterator
from typing import Protocol

from kvfill.measure.caveats import Caveat
from kvfill.measure.results.caveats import DiffKind
from kvfill.measure.results.models import Provenance


class Side(Protocol):
    @property
    def format_version(self) -> int: ...
    @property
    def complete(self) -> bool | None: ...
    @property
    def provenance(self) -> Provenance: ...
    @property
    def warnings(self) -> list[str]: ...
    @property
    def caveats(self) -> list[Caveat]: ...


def caveats_of_both(a: Side, b: Side) -> Iterator[Caveat]:
    if (a.format_version == 1) != (b.format_version == 1):
        yield DiffKind.OTHER_FORMAT()
    if _sampling(a.provenance) != _sampling(b.provenance):
        yield DiffKind.OTHER_SAMPLING(one=_sampling(a.provenance), other=_sampling(b.provenance))
    for side, result in (("A", a), ("B", b)):
        if result.complete is False:
            yield DiffKind.INCOMPLETE(side=side)
    kinds = {caveat.message: caveat.kind for caveat in [*a.caveats, *b.caveats]}
    in_a, in_b = set(a.warnings), set(b.warnings)
    for warning in dict.fromkeys([*a.warnings, *b.warnings]):
        side = "B" if warning not in in_a else "A" if warning not in in_b else "Both"
        kind = kinds.get(warning, DiffKind.EARLIER_RELEASE.kind)
        yield Caveat(kind=kind, message=f"{side}: {warning}")


def _sampling(provenance: Provenance) -> str:
    if provenance.sampling is None or provenance.sampling.temperature == 0:
        return "greedy decoding"
    given = provenance.sampling.model_dump(exclude_none=True)
    words = ", ".join(f"{name} {value:g}" for name, value in given.items())
    return words or "its server's own settings"
