"""Data-parallel ranks that do not step together, as those of a model without experts.

A prefill holds up only its own rank, so each is simulated as a small replica of its own.
"""

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.sizing.replica import ReplicaModel
from kvfill.measure.sizing.scheduler import NOBODY
from kvfill.measure.sizing.slo import Tallies


def ranks_apart(model: ReplicaModel) -> tuple[ReplicaModel, int]:
    """What to simulate, and how many of that make a replica."""
    prefill, limits, paces = model.prefill, model.limits, model.latency.paces
    if prefill is None or prefill.rules.ranks_step_together or prefill.ranks == 1:
        return model, 1
    count = prefill.ranks
    # A batch was measured with an equal part of it on each rank.
    batches = np.minimum(count * np.arange(len(paces)), len(paces) - 1)
    limits = limits._replace(
        slots=np.ceil(limits.slots / count),
        most_open=limits.most_open / count,
        cache_tokens=limits.cache_tokens / count,
    )
    latency = model.latency._replace(paces=paces[batches])
    return model._replace(latency=latency, limits=limits, prefill=prefill._replace(ranks=1)), count


def rejoined(
    states: NDArray[np.void], progress: NDArray[np.void], ticks: Tallies, count: int
) -> NDArray[np.void]:
    """The states of whole replicas, each as near to a limit as its fullest rank.

    It changes `progress` and `ticks` to be of those too.
    """
    rows = progress["replica"] != NOBODY
    progress["replica"][rows], progress["rank"][rows] = np.divmod(progress["replica"][rows], count)
    ticks["peak_requests"] *= count
    ranks = states.reshape(-1, count)
    replicas = ranks[:, 0].copy()
    replicas["excess"] = ranks["excess"].sum(axis=1)
    replicas["peak_cache"] = ranks["peak_cache"].max(axis=1)
    replicas["peak_requests"] = count * ranks["peak_requests"].max(axis=1)
    return replicas
