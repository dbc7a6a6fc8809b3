"""The bytes of weights that a step must read on one device, as they are stored there."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from kvfill.measure.engines.compat import APPLY_EXPERTS, towers_of
from kvfill.measure.explain.step import Uncountable

# MLA and its indexer decode with copies that they made, and then leave the originals unread.
COPIED_FROM = [
    *(("W_UK_T", "kv_b_proj"), ("W_K", "kv_b_proj")),
    *(("W_UK_T_dcp_qrep", "W_UK_T"), ("W_UV_dcp", "W_UV")),
    *(("wk_weights_proj", "wk"), ("wk_weights_proj", "weights_proj")),
]
TABLES = (VocabParallelEmbedding, torch.nn.Embedding)
# For each weight. Smaller parameters are only the scales of weights that a kernel keeps elsewhere.
LEAST_BITS = 2


class Weights(NamedTuple):
    """Of one model, less its routed experts, which only a run can count."""

    each_pass: int
    first_pass: int  # what a draft model reads only once a step
    each_token: float  # the rows that it looks up

    def bytes_of(self, passes: int, tokens: float) -> float:
        return passes * self.each_pass + self.first_pass + tokens * self.each_token


def weights_of(
    model: Module, is_first: bool = True, is_last: bool = True, once: Collection[str] = ()
) -> Weights:
    """A pipeline's first stage looks tokens up, and its last one computes logits.

    `once` names the submodules that only a step's first pass runs.
    """
    modules = dict(_used_modules(model))
    tables = [module for module in modules.values() if isinstance(module, TABLES)]
    heads = [table for table in tables if isinstance(table, ParallelLMHead)]
    looked_up = [table for table in tables if table not in heads]
    # Some models with tied weights have no head, and multiply by the first table itself.
    heads = heads or looked_up[:1]
    unread = {id(each) for module in modules.values() for each in _unread(module)}
    read: dict[bool, list[torch.Tensor]] = {True: [], False: []}
    for name, module in modules.items():
        _require_known(name, module)
        if id(module) not in unread and (module not in tables or (is_last and module in heads)):
            is_once = any(part in once for part in name.split("."))
            read[is_once] += [tensor for tensor in _own(module) if id(tensor) not in unread]
    rows = sum(map(_row_bytes, looked_up)) if is_first else 0
    return Weights(_distinct_bytes(read[False]), _distinct_bytes(read[True]), rows)


def expert_layers(model: Module) -> list[Module]:
    return [module for _, module in _used_modules(model) if hasattr(module, APPLY_EXPERTS)]


def expert_bytes(layer: Any, chosen: torch.Tensor) -> int:
    """Of the experts among `chosen`, a router's answer, that this device holds."""
    experts = layer.routed_experts
    tensors, count = _stacked(experts), int(experts.local_num_experts)
    chosen = chosen.unique().long()
    chosen = chosen[chosen >= 0]
    if (to_local := experts.expert_map_manager.expert_map) is not None:
        chosen = to_local[chosen.to(to_local.device)]
    return _distinct_bytes(tensors) // count * int(((chosen >= 0) & (chosen < count)).sum())


def _used_modules(model: Module) -> Iterator[tuple[str, Module]]:
    """A decode step runs no vision or audio tower."""
    towers = tuple(f"{name}." for name in towers_of(model))
    return (each for each in model.named_modules() if not f"{each[0]}.".startswith(towers))


def _own(module: Module) -> list[torch.Tensor]:
    """With their scales, if they are quantised."""
    tensors: list[torch.Tensor] = [p for p in module.parameters(recurse=False) if not p.is_meta]
    if isinstance(module, LinearBase):
        if isinstance(fused := vars(module).get("weight"), torch.Tensor):
            tensors.append(fused)  # One that is made of others is no parameter.
        inputs = getattr(module, "input_size_per_partition", module.input_size)
        elements = inputs * sum(getattr(module, "output_partition_sizes", [module.output_size]))
        if isinstance(module.quant_method, UnquantizedLinearMethod) and not module.weight.numel():
            # The CPU backend hands the matrix to its kernel, and keeps only the sizes.
            tensors.append(torch.empty(elements, dtype=module.params_dtype, device="meta"))
        _require_in_sight(tensors, elements, module)
    return tensors


def _unread(module: Module) -> Iterator[object]:
    """What it holds that is not read whole in every pass."""
    if hasattr(module, APPLY_EXPERTS):
        yield from _stacked(module.routed_experts)
    for copy, name in COPIED_FROM:
        if getattr(module, copy, None) is not None:
            original = getattr(module, name, None)
            yield from original.modules() if isinstance(original, Module) else [original]


def _stacked(experts: Any) -> list[torch.Tensor]:
    """The parameters that have a slice for each expert."""
    count = experts.local_num_experts
    tensors = [each for each in experts.parameters() if each.ndim > 1 and len(each) == count]
    matrix = experts.moe_config.hidden_dim * experts.moe_config.intermediate_size_per_partition
    _require_in_sight(tensors, count * 2 * matrix, experts)
    return tensors


def _require_in_sight(tensors: list[torch.Tensor], num_weights: int, layer: Any) -> None:
    if 8 * _distinct_bytes(tensors) < LEAST_BITS * num_weights:
        raise Uncountable(f"{type(layer.quant_method).__name__} keeps its weights out of sight")


def _row_bytes(table: Any) -> float:
    """A device holds only its share of the rows, and reads those."""
    return float(_distinct_bytes(_own(table)) / table.num_embeddings)


def _require_known(name: str, module: Module) -> None:
    """Counting whole a module of which a step reads only a part could be wrong many times over."""
    kind = type(module).__name__
    if isinstance(module, TABLES) or hasattr(module, APPLY_EXPERTS):
        return
    if name.rpartition(".")[2] == "experts" or (
        re.search("moe|expert", kind, re.IGNORECASE)
        and not hasattr(module, "expert_map_manager")
        and any(each.ndim > 2 for each in module.parameters(recurse=False))
    ):
        raise Uncountable(f"kvfill cannot see which experts a {kind} uses")
    if "Embedd" in kind and any(
        _own(each) for each in module.modules() if not isinstance(each, TABLES)
    ):
        raise Uncountable(f"kvfill does not know which rows a {kind} reads")


def _distinct_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Two modules may hold the same memory."""
    return sum(
        {(each.data_ptr() or id(each), each.nbytes): each.nbytes for each in tensors}.values()
    )
