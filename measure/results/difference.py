"""What `diff` returns, and what qualifies any difference between two results, A and B."""

from collections.abc import Iterator
from typing import Any

from kvfill.errors import KVFillError
from kvfill.measure.caveats import Caveat, Kind
from kvfill.measure.results.layout import shown
from kvfill.measure.results.models import Change, Measured, Model, Provenance, Qualified, Skipped


class PointChange(Model):
    """One point that both sweeps have."""

    context: int
    mix: str | None
    batch: int
    before_ms: float
    after_ms: float
    change: Change | None  # None where a side has only one repeat
    mean_change: Change | None = None
    percentile_change: Change | None = None  # where both were given the same percentile
    at_most: float | None = None  # the largest loss in any of them that the noise leaves likely
    over_limit: bool


class BatchChange(Model):
    """The largest batch at a context that both sweeps searched under the same target."""

    context: int
    mix: str | None
    before: int
    after: int
    measurable: bool
    over_limit: bool


class SizeChange(Model):
    """Two sizings' answers, each before and after."""

    replicas: tuple[int | None, int | None]
    devices: tuple[int | None, int | None]
    requests_per_s_per_replica: tuple[float | None, float | None]
    cost_per_million_tokens: tuple[float | None, float | None]
    # Of a given pool, over the requests that both had.
    paired_requests: int | None = None
    tpot_ms: tuple[float | None, float | None] = (None, None)
    tpot_change: Change | None = None
    ttft_change: Change | None = None
    # Where a replica prefills: the mean of the first tokens that were measured, and so on.
    ttft_ms: tuple[float | None, float | None] = (None, None)
    prefix_hit_rate: tuple[float | None, float | None] = (None, None)
    decided_by: tuple[str | None, str | None] = (None, None)
    preempted_share: tuple[float | None, float | None] = (None, None)
    over_limit: bool


class DiffResult(Qualified):
    points: list[PointChange]
    max_batch: list[BatchChange] = []
    sizing: SizeChange | None = None  # for results of `size`, which have no points
    lost: list[Skipped] = []  # what A ran and B could not
    provenance: dict[str, list[Any]]  # each field that differs, before and after
    fail_over: float | None
    failed: bool
    passed: bool = False  # A result that is neither is undecided.


class Undecided(KVFillError):
    """B has been shown neither to be within the limit nor to be over it."""

    def __init__(self, message: str, result: DiffResult) -> None:
        super().__init__(message)
        self.result = result


class DiffKind(Kind):
    """Caveats about the difference between two results."""

    NOT_JUDGED = "One repeat gives no interval, so these are not judged: {points}."
    UNMATCHED_POINTS = "Only {side} has {count}: {points}."
    OTHER_TARGET = (
        "A was held to {one} and B to {other}, so their percentiles and largest batches are not "
        "judged."
    )
    OTHER_SAMPLING = (
        "A sampled with {one} and B with {other}. That changes a step's time, and how many drafts "
        "are accepted."
    )
    OTHER_FORMAT = (
        "One result is of format 1, whose steps include output processing, so it is slower."
    )
    INCOMPLETE = "{side} is not complete."
    EARLIER_RELEASE = "{warning}"  # from a file whose warnings have no kinds


def caveats_of_both(a: Measured, b: Measured) -> Iterator[Caveat]:
    if (a.format_version == 1) != (b.format_version == 1):
        yield DiffKind.OTHER_FORMAT()
    if _sampling(a.provenance) != _sampling(b.provenance):
        yield DiffKind.OTHER_SAMPLING(one=_sampling(a.provenance), other=_sampling(b.provenance))
    for side, result in (("A", a), ("B", b)):
        if result.complete is False:
            yield DiffKind.INCOMPLETE(side=side)
    for caveat in dict.fromkeys([*a.caveats, *b.caveats]):
        side = "B" if caveat not in a.caveats else "A" if caveat not in b.caveats else "Both"
        yield Caveat(kind=caveat.kind, message=f"{side}: {caveat.message}")


def _sampling(provenance: Provenance) -> str:
    if provenance.sampling is None or provenance.sampling.temperature == 0:
        return "greedy decoding"
    given = provenance.sampling.model_dump(exclude_none=True)
    words = ", ".join(f"{name} {value:g}" for name, value in given.items())
    return words or "its server's own settings"


def provenance_notes(result: DiffResult) -> list[str]:
    notes = [f"{name}: {shown(a)} -> {shown(b)}" for name, (a, b) in result.provenance.items()]
    return notes or ["Nothing differs in provenance."]
