"""Mends vLLM's simulated router, in the engines that kvfill starts.

A CUDA graph pads a batch with rows that a real router gives no expert. The simulator routes them
like tokens, so a step reads the weights of experts that no request uses.
"""

from typing import Any

import torch
from vllm import envs
from vllm._aiter_ops import rocm_aiter_ops
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
    RoutingSimulator,
    RoutingStrategy,
)

from kvfill.core.vllm.compat import routing_strategies

NO_EXPERT = -1


class WithoutPadding(RoutingStrategy):
    """Where a kernel cannot skip a row, that row follows the first, and so adds no expert."""

    def __init__(self, strategy: RoutingStrategy) -> None:
        self._strategy = strategy

    def route_tokens(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        top_k: int,
        indices_type: torch.dtype | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # In a signed type, whichever the kernel takes.
        weights, experts = self._strategy.route_tokens(hidden_states, router_logits, top_k, None)
        if (padding := _padding_of(experts)) is not None:
            if rocm_aiter_ops.is_fused_moe_enabled():
                experts = torch.where(padding, experts[:1], experts)
            else:
                experts.masked_fill_(padding, NO_EXPERT)
        return weights, experts.to(indices_type or experts.dtype)

    @property
    def supports_monolithic_logits(self) -> Any:
        return self._strategy.supports_monolithic_logits

    def generate_monolithic_logits(self, router_logits: torch.Tensor) -> torch.Tensor:
        """For a kernel that does its own routing."""
        logits: torch.Tensor = self._strategy.generate_monolithic_logits(router_logits)
        padding = _padding_of(logits)
        return logits if padding is None else torch.where(padding, logits[:1], logits)


def leave_padding_unrouted() -> None:
    """Call it before the model is built."""
    for name, strategy in routing_strategies().items():
        if not isinstance(strategy, WithoutPadding):
            RoutingSimulator.register_strategy(name, WithoutPadding(strategy))


def _padding_of(rows: torch.Tensor) -> torch.Tensor | None:
    """As for a real router, there is no mask for rows that were gathered from other ranks."""
    if not (envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available()):
        return None
    padding: torch.Tensor | None = get_forward_context().is_padding
    return None if padding is None or len(padding) < len(rows) else padding[: len(rows), None]
