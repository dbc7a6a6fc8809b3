"""What one worker's models read in a step, as numbers from which any batch's bytes follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from vllm.distributed import get_pp_group

from kvfill.measure.explain.cache import Cache, cache_of
from kvfill.measure.explain.step import Step, Uncountable, reason
from kvfill.measure.explain.weights import Weights, expert_layers, weights_of

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerBase

Value = TypeVar("Value")
# These run all of their draft model for each token, or with parallel drafting once for them all.
WHOLE_MODEL_DRAFTERS = ("draft_model", "eagle", "eagle3", "mtp", "dflash")


class Inventory(NamedTuple):
    """Each list has the target model's, and then any draft model's."""

    weights: list[Weights] | Uncountable
    caches: list[Cache] | Uncountable
    has_experts: bool

    def weight_bytes(self, step: Step) -> float:
        """Less those of routed experts."""
        if isinstance(self.weights, Uncountable):
            raise self.weights
        target, *drafters = self.weights
        requests = len(step.lengths) / step.microbatches
        tokens = requests * step.tokens_per_request
        drafted = tokens + requests * (step.draft_passes - 1)
        of_drafters = sum(each.bytes_of(step.draft_passes, drafted) for each in drafters)
        return step.microbatches * (target.bytes_of(1, tokens) + of_drafters)

    def kv_bytes(self, step: Step) -> float:
        if isinstance(self.caches, Uncountable):
            raise self.caches
        target, *drafters = self.caches
        of_drafters = sum(each.bytes_of(step, step.draft_passes) for each in drafters)
        return target.bytes_of(step, 1) + of_drafters


def models_of(worker: WorkerBase) -> list[Module]:
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]


def inventory_of(worker: WorkerBase) -> Inventory:
    config, models, stage = worker.vllm_config, models_of(worker), get_pp_group()
    kv_cache_config = worker.model_runner.kv_cache_config

    def weights() -> list[Weights]:
        offload = config.offload_config
        if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
            raise Uncountable("some of them are offloaded to the host")
        target = weights_of(models[0], stage.is_first_rank, stage.is_last_rank)
        return [target, *(weights_of(each, once=_once_a_step(config)) for each in models[1:])]

    def caches() -> list[Cache]:
        drafters = [cache_of(m, config, kv_cache_config, _once_a_step(config)) for m in models[1:]]
        return [cache_of(models[0], config, kv_cache_config), *drafters]

    has_experts = any(map(expert_layers, models))
    return Inventory(_or_why_not(weights), _or_why_not(caches), has_experts)


def draft_passes(speculation: Any, tokens_per_request: float) -> int:
    if speculation is None:
        return 0
    if speculation.parallel_drafting:
        return 1
    if speculation.uses_dynamic_speculative_decoding():
        return max(1, round(tokens_per_request) - 1)
    return int(speculation.num_speculative_tokens)


def _once_a_step(config: VllmConfig) -> list[str]:
    """The draft model's submodules that only its first pass runs."""
    speculation = config.speculative_config
    method, drafter = speculation.method, speculation.draft_model_config.hf_config
    if method not in WHOLE_MODEL_DRAFTERS:
        raise Uncountable(f"kvfill does not know what the passes of a {method} drafter read")
    if method == "mtp" and (getattr(drafter, "n_predict", None) or 1) > 1:
        raise Uncountable("kvfill does not know which of several MTP modules a pass runs")
    if getattr(speculation, "draft_lm_head_quantization", None):
        raise Uncountable("the drafter's quantised head is out of sight")
    shares_index = getattr(drafter, "index_share_for_mtp_iteration", False)
    # EAGLE-3's `fc` takes the target's hidden states. EAGLE's is part of every pass.
    return [*(["fc"] if method == "eagle3" else []), *(["indexer"] if shares_index else [])]


def _or_why_not(count: Callable[[], Value]) -> Value | Uncountable:
    try:
        return count()
    except Uncountable as why:
        return why
    except Exception as error:  # A model's modules are its authors' to change.
        return Uncountable(f"counting them failed: {reason(error)}")
