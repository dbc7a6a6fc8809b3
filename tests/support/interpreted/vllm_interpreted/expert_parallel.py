"""What vLLM's CPU backend lacks for expert parallel. A worker imports it as it joins its group."""

from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

apply_experts = CPUUnquantizedExperts.apply


def apply_local_experts(self: Any, **arguments: Any) -> None:
    """The CPU kernel ignores the map, and would read another rank's experts out of bounds."""
    if (expert_map := arguments["expert_map"]) is not None:
        local = expert_map[arguments["topk_ids"].long()].to(arguments["topk_ids"].dtype)
        arguments["topk_ids"] = local.clamp(min=0)
        arguments["topk_weights"] = arguments["topk_weights"] * (local >= 0)
    apply_experts(self, **arguments)


CPUUnquantizedExperts.apply = apply_local_experts


class Communicator(CpuCommunicator):  # type: ignore[misc]
    """Both are an all-reduce, since gloo gathers only tensors of one size."""

    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self._gather(tensor, dim, sizes) for tensor in input_]
        return self._gather(input_, dim, sizes)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total: torch.Tensor = self.all_reduce(input_.clone())
        parts = torch.split(total, sizes or total.shape[dim] // self.world_size, dim)
        return parts[int(self.rank_in_group)].contiguous()

    def _gather(self, ours: torch.Tensor, dim: int, sizes: list[int] | None) -> torch.Tensor:
        sizes = sizes or [ours.shape[dim]] * self.world_size
        shape = list(ours.shape)
        shape[dim] = sum(sizes)
        whole = ours.new_zeros(shape)
        whole.split(sizes, dim)[self.rank_in_group].copy_(ours)
        total: torch.Tensor = self.all_reduce(whole)
        return total
