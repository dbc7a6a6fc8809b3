"""Makes one sizing of those of an engine's several starts."""

import math
from collections.abc import Sequence

from kvfill.measure.caveats import of_repeated_runs
from kvfill.measure.results.layout import listed
from kvfill.measure.sizing import pairs
from kvfill.measure.sizing.caveats import SizeKind
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sizing.split import split_of


def over_starts(starts: Sequence[SizeResult]) -> SizeResult:
    """A pool must hold its traffic however its replicas happen to start, so the worst counts."""
    if starts[0].pools:
        return split_of(
            {role: over_starts([x.pools[role] for x in starts]) for role in starts[0].pools}
        )
    worst = max(starts, key=lambda start: (start.replicas or math.inf, -(start.headroom or 1)))
    caveats = [*worst.caveats]
    kinds = {caveat.kind for caveat in caveats}
    others = of_repeated_runs([start.caveats for start in starts])
    caveats += [caveat for caveat in others if caveat.kind not in kinds]
    if worst.provenance.replicas:
        worst = pairs.pooled(worst, starts)
    elif len({start.replicas for start in starts}) > 1:
        answers = listed([start.replicas or "more than any number of" for start in starts])
        caveats.append(SizeKind.STARTS_DISAGREE(answers=answers))
    provenance = worst.provenance.model_copy(update={"starts": len(starts)})
    return worst.model_copy(update={"provenance": provenance}).with_caveats(caveats)
