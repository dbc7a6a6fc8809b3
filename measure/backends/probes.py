"""Watches a worker's model for non-finite logits and for the experts that each step uses.

Probes cost time, so they are on only in runs that are not timed.
"""

from collections.abc import Callable
from typing import Any

import torch

ATTRIBUTE = "kvfill_probe"


class Probe:
    def __init__(self, model: Any) -> None:
        self.counting_experts = False
        self._non_finite: list[torch.Tensor] = []
        self._experts: list[int] = []
        self._restore: list[Callable[[], None]] = []
        self._wrap(model, "compute_logits", self._see_logits)
        # vLLM's own capture of routed experts does not work with every MoE kernel. This is where
        # all of them are handed the router's logits.
        for module in model.modules():
            if hasattr(module, "router") and hasattr(module, "_apply_quant_method"):
                self._wrap(module, "_apply_quant_method", self._see_routing)

    def remove(self) -> tuple[int | None, list[int]]:
        """Rows of logits that were not finite, and the distinct experts in each layer and step."""
        for restore in self._restore:
            restore()
        return sum(map(int, self._non_finite)) if self._non_finite else None, self._experts

    def _wrap(self, owner: Any, name: str, see: Callable[[Any, Any, dict[str, Any]], None]) -> None:
        original = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            see(owner, result, kwargs)
            return result

        setattr(owner, name, watched)
        self._restore.append(lambda: setattr(owner, name, original))

    def _see_logits(self, model: Any, logits: Any, kwargs: dict[str, Any]) -> None:
        if logits is not None:
            # Some models mask tokens with minus infinity, which a row's maximum ignores.
            self._non_finite.append((~logits.amax(-1).isfinite()).sum())

    def _see_routing(self, layer: Any, result: Any, kwargs: dict[str, Any]) -> None:
        if self.counting_experts:
            routed = {
                key: kwargs.get(key) for key in ("hidden_states", "router_logits", "input_ids")
            }
            _, experts = layer.router.select_experts(**routed)
            self._experts.append(len(experts.unique()))


def attach(worker: Any) -> None:
    setattr(worker, ATTRIBUTE, Probe(worker.get_model()))


def count_experts(worker: Any, counting: bool) -> None:
    getattr(worker, ATTRIBUTE).counting_experts = counting


def detach(worker: Any) -> tuple[int | None, list[int]]:
    probe: Probe = getattr(worker, ATTRIBUTE)
    return probe.remove()
