"""Watches a worker's model for non-finite logits and for the experts that each step uses.

Probes cost time, so they are on only in runs that are not timed.
"""

from __future__ import annotations

import statistics
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kvfill.measure.backend import Run
from kvfill.measure.engines.compat import APPLY_EXPERTS, replaced, uncompiled, without_cuda_graphs
from kvfill.measure.engines.local.engine import InProcessEngine

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase

ATTRIBUTE = "kvfill_probe"


class Probed(NamedTuple):
    run: Run
    non_finite_logits: int | None
    distinct_experts: float | None
    hottest_expert_load: float | None


class Routing(NamedTuple):
    """One layer in one step."""

    distinct_experts: int
    hottest_expert_load: int  # the tokens that the busiest expert gets


class Observed(NamedTuple):
    """What one worker's probe saw."""

    non_finite_rows: int | None  # None if it saw no logits
    routing: list[Routing]


def run_probed(engine: InProcessEngine, prompts: Sequence[list[int]], output_len: int) -> Probed:
    engine.on_workers(attach, engine.info.is_moe)
    run = engine.run(
        prompts, output_len, on_steady=lambda steady: engine.on_workers(count_experts, steady)
    )
    workers = engine.on_workers(detach)
    rows = [seen.non_finite_rows for seen in workers if seen.non_finite_rows is not None]
    routing = [routed for seen in workers for routed in seen.routing]
    experts, load = map(statistics.fmean, zip(*routing, strict=True)) if routing else (None, None)
    return Probed(run, max(rows, default=None), experts, load)


class Probe:
    def __init__(self, model: torch.nn.Module, is_moe: bool, device: torch.device) -> None:
        self.counting_experts = self._router_failed = False
        self._non_finite: list[torch.Tensor] = []
        self._routing: list[Routing] = []
        self._restore = ExitStack()
        if is_moe:  # A graph replays the experts' kernels without calling their layer.
            self._restore.enter_context(without_cuda_graphs())
        # On a GPU that layer is a custom op, which compiled code still calls. Here it is traced.
        if is_moe and device.type == "cpu":
            self._restore.enter_context(uncompiled(model))
        self._wrap(model, "compute_logits", self._see_logits)
        # vLLM's own capture of routed experts does not work with every MoE kernel. This is where
        # all of them are handed the router's logits.
        for module in model.modules():
            if hasattr(module, "router") and hasattr(module, APPLY_EXPERTS):
                self._wrap(module, APPLY_EXPERTS, self._see_routing)

    def remove(self) -> Observed:
        self._restore.close()
        return Observed(
            sum(map(int, self._non_finite)) if self._non_finite else None, self._routing
        )

    def _wrap(
        self, owner: torch.nn.Module, name: str, see: Callable[[Any, Any, dict[str, Any]], None]
    ) -> None:
        original = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            see(owner, result, kwargs)
            return result

        self._restore.enter_context(replaced(owner, name, watched))

    def _see_logits(
        self, model: torch.nn.Module, logits: torch.Tensor | None, kwargs: dict[str, Any]
    ) -> None:
        if logits is not None:
            # Some models mask tokens with minus infinity, which a row's maximum ignores.
            self._non_finite.append((~logits.amax(-1).isfinite()).sum())

    def _see_routing(self, layer: Any, result: Any, kwargs: dict[str, Any]) -> None:
        if not self.counting_experts or self._router_failed:
            return
        try:
            experts = chosen_experts(layer, kwargs)
            # The rows that pad a batch get -1.
            _, loads = experts[experts >= 0].unique(return_counts=True)
        except Exception:  # vLLM never calls the router of a kernel that does its own routing.
            traceback.print_exc()  # into the engine's log
            self._router_failed, self._routing = True, []
            return
        if len(loads):
            self._routing.append(Routing(len(loads), int(loads.max())))


def chosen_experts(layer: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """For each token. `kwargs` are those of the layer's `APPLY_EXPERTS`."""
    routed = {key: kwargs.get(key) for key in ("hidden_states", "router_logits", "input_ids")}
    experts: torch.Tensor = layer.router.select_experts(**routed)[1]
    return experts


def attach(worker: WorkerBase, is_moe: bool) -> None:
    setattr(worker, ATTRIBUTE, Probe(worker.get_model(), is_moe, worker.device))


def count_experts(worker: WorkerBase, counting: bool) -> None:
    getattr(worker, ATTRIBUTE).counting_experts = counting


def detach(worker: WorkerBase) -> Observed:
    probe: Probe = getattr(worker, ATTRIBUTE)
    return probe.remove()
