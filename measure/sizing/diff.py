"""What changed from one sizing to another, and whether that fails a limit."""

import math

from kvfill.errors import KVFillError
from kvfill.measure.results.models import DiffResult, SizeChange
from kvfill.measure.results.provenance import differing
from kvfill.measure.results.sides import caveats_of_both
from kvfill.measure.sizing.caveats import SizeKind
from kvfill.measure.sizing.ranking import same_question
from kvfill.measure.sizing.result import SizeResult

FIGURES = ("replicas", "devices", "requests_per_s_per_replica", "cost_per_million_tokens")


def diff_sizings(a: SizeResult, b: SizeResult, fail_over: float | None) -> DiffResult:
    """B loses by more devices, by having no answer, or by failing at a load that A held."""
    is_same = same_question(a, b)
    if fail_over is not None:
        if not (a.replicas and b.complete):
            side = "B is not complete" if a.replicas else "A has no number of replicas"
            raise KVFillError(f"{side}, so B cannot pass: size it again")
        if not is_same:
            raise KVFillError(SizeKind.OTHER_TRAFFIC().message)
    is_over = fail_over is not None and _loss(a, b) > fail_over / 100
    figures = {name: (getattr(a, name), getattr(b, name)) for name in FIGURES}
    result = DiffResult(
        points=[],
        sizing=SizeChange(**figures, over_limit=is_over),
        provenance=differing([a.provenance, b.provenance]),
        fail_over=fail_over,
        failed=is_over,
    )
    return result.with_caveats(
        [*([] if is_same else [SizeKind.OTHER_TRAFFIC()]), *caveats_of_both(a, b)]
    )


def _loss(a: SizeResult, b: SizeResult) -> float:
    if not (a.replicas and b.replicas):
        return math.inf
    each_a, each_b = (a.provenance.devices, b.provenance.devices)
    if not (each_a and each_b):
        each_a = each_b = 1
    loss = b.replicas * each_b / (a.replicas * each_a) - 1
    if a.requests_per_s_per_replica and b.requests_per_s_that_failed:
        held, failed = a.requests_per_s_per_replica / each_a, b.requests_per_s_that_failed / each_b
        loss = max(loss, 1 - failed / held)
    return loss
