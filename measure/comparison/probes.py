"""Watches a worker's model for non-finite logits and for the experts that each step uses.

Probes cost time, so they are on only in runs that are not timed.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kvfill.measure.backend import Run
from kvfill.measure.engines.local.engine import InProcessEngine
from kvfill.measure.engines.local.hooks import Hook

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase


class Probed(NamedTuple):
    run: Run
    non_finite_logits: int | None
    distinct_experts: float | None
    hottest_expert_load: float | None


class Routing(NamedTuple):
    """One layer in one step."""

    distinct_experts: int
    hottest_expert_load: int  # the tokens that the busiest expert gets


class ProbeCounts(NamedTuple):
    """What one worker's probe saw."""

    non_finite_rows: int | None  # None if it saw no logits
    routing: list[Routing]


def run_probed(engine: InProcessEngine, prompts: Sequence[list[int]], output_len: int) -> Probed:
    run, workers = engine.run_hooked(
        prompts, output_len, functools.partial(Probe, engine.info.is_moe)
    )
    rows = [seen.non_finite_rows for seen in workers if seen.non_finite_rows is not None]
    routing = [routed for seen in workers for routed in seen.routing]
    experts, load = map(statistics.fmean, zip(*routing, strict=True)) if routing else (None, None)
    return Probed(run, max(rows, default=None), experts, load)


class Probe(Hook[ProbeCounts]):
    def __init__(self, is_moe: bool) -> None:
        super().__init__()
        self._is_moe = is_moe
        self._non_finite: list[torch.Tensor] = []
        self._routing: list[Routing] = []

    def install(self, worker: WorkerBase) -> None:
        model = worker.get_model()
        self.wrap(model, "compute_logits", self._see_logits)
        if self._is_moe:
            self.watch_experts(worker, [model], lambda: self.is_steady, self._see_routing)

    def found(self) -> ProbeCounts:
        rows = sum(map(int, self._non_finite)) if self._non_finite else None
        return ProbeCounts(rows, [] if self.router_error else self._routing)

    def _see_logits(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logits = compute(*args, **kwargs)
        if logits is not None:
            # Some models mask tokens with minus infinity, which a row's maximum ignores.
            self._non_finite.append((~logits.amax(-1).isfinite()).sum())
        return logits

    def _see_routing(self, layer: Any, experts: torch.Tensor) -> None:
        _, loads = experts[experts >= 0].unique(return_counts=True)  # Rows of padding get -1.
        if len(loads):
            self._routing.append(Routing(len(loads), int(loads.max())))
