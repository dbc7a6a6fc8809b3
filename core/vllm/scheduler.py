"""The connector in the scheduler: which requests are filled, and which of their blocks."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from kvfill.core.cache.resolver import Group
from kvfill.core.config import FillConfig
from kvfill.core.fill.plan import GroupPlan, PlanBuilder, blocks_left_to_zero, columns_holding
from kvfill.core.fill.startup import filled_for_each_request, warn_of_config
from kvfill.core.recording.errors import RecordingChangedError
from kvfill.core.starter.strategy import Real
from kvfill.core.vllm import compat
from kvfill.core.vllm.accounting import Accounting, Admission, Receipt
from kvfill.core.vllm.reasons import reason_to_decline
from kvfill.core.vllm.recorder import Chunk
from kvfill.core.vllm.request_params import NO_PARAMS, RequestParams, params_of
from kvfill.errors import KVFillError, StrategyError
from kvfill.plugins import Offer
from kvfill.plugins import Request as StrategyRequest
from kvfill.plugins.checks import ask_offer, blamed_on

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

NO_OFFER = Offer(0, key=0)
MAX_ERROR_CHARS = 400


@dataclass
class FillMetadata(KVConnectorMetadata):
    """What the workers are to write in one step."""

    plans: Sequence[GroupPlan] = field(default_factory=list)
    redo_startup_fill: bool = False
    chunk: Chunk | None = None  # of a prompt that is being recorded


@dataclass
class RequestState:
    """A request, from its arrival until it finishes."""

    receipt: Receipt
    decline_reason: str | None
    offer: Offer = NO_OFFER
    offered_at_output_tokens: int = -1  # how many it had generated when `offer` was made
    prompt_key: int | None = None  # its prompt's hash, if that was ever needed
    num_cached_tokens: int = 0  # its local prefix hit, when vLLM last asked
    awaits_blocks: bool = False  # vLLM has asked, and has not allocated since
    was_admitted: bool = False
    params: RequestParams = field(default_factory=lambda: NO_PARAMS)


class ConnectorScheduler:
    """Offers a strategy's tokens to vLLM, and plans the blocks that it allocates for them."""

    def __init__(
        self, config: FillConfig, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig
    ) -> None:
        self.accounting = Accounting()
        self.requests: dict[str, RequestState] = {}
        self._config, self.strategy = config, config.strategy
        groups = compat.describe_groups(vllm_config, kv_cache_config)
        for group in groups:
            if group.unknown_kind and not group.skipped:
                self.accounting.warn_once(
                    f"KV group {group.index} has a {group.unknown_kind}, which kvfill does not "
                    f"know. It is filled as a group of the kind {group.kind!r}: check that with "
                    "`kvfill compare`."
                )
        self._groups = filled_for_each_request(config, groups)
        self._has_state = any(not group.is_positional for group in self._groups)
        self._num_state_groups = sum(group.kind == "state" for group in groups)
        self._prefill_rules = _prefill_rules(vllm_config, groups)
        self._plan = PlanBuilder()
        self._holds: dict[Request, ExitStack] = {}
        self._redo_startup_fill = False
        prefix_caching = vllm_config.cache_config.enable_prefix_caching
        self._caches_prefixes = prefix_caching
        self._is_mostly_exact = "exact" in config.strategy.fidelities() and not isinstance(
            config.strategy, Real
        )
        with blamed_on(config.strategy, "start_scheduler"):
            config.strategy.start_scheduler()
        warn_of_config(config.strategy, prefix_caching)
        speculation = vllm_config.speculative_config
        has_several_mtp_modules = speculation is not None and speculation.use_multi_module_mtp()
        if self._is_mostly_exact and has_several_mtp_modules:
            self.accounting.warn_once(
                "this model drafts with several MTP modules, whose last positions KV alone cannot "
                "restore. Replayed tokens are exact, but drafts and their acceptance can differ."
            )

    def bind(self, manager: KVCacheManager) -> None:
        self._block_pool = manager.block_pool
        if manager.enable_caching and not compat.COUNTS_A_LOADED_STATES_BLOCK:
            # When a load ends on a block boundary, vLLM takes two blocks for each recurrent group
            # after checking for one, and dies if the second is not there.
            manager.watermark_blocks = max(manager.watermark_blocks, self._num_state_groups)

    def on_new_request(self, request: Request) -> None:
        state = self._state_of(request)
        is_exact = _is_exact(state.offer) and not state.params.approximate
        if self._caches_prefixes and is_exact != self._is_mostly_exact:
            # Exact and approximate requests share no block. The rarer kind is hashed again.
            request.cache_salt = f"kvfill-apart:{request.cache_salt}"
            request.block_hashes.clear()
            request.update_block_hashes()

    def get_num_new_matched_tokens(self, request: Request, num_cached_tokens: int) -> int:
        """vLLM may ask again, trim the answer or drop it, so nothing is counted or planned here."""
        state = self._state_of(request)
        state.num_cached_tokens, state.awaits_blocks = num_cached_tokens, True
        if self._num_offered_tokens(state) and request not in self._holds:
            self._hold(request, state)
        return self._num_offered_tokens(state)

    def offered_tokens(self, request: Request) -> int:
        """From the request's start, whatever the prefix cache holds."""
        state = self._state_of(request)
        return state.offer.tokens if self._would_fill(state) else 0

    def longest_hit(self, request: Request) -> int | None:
        """A tail is computed, even where a longer prompt has left filled blocks under it."""
        state = self._state_of(request)
        has_tail = state.receipt.uncached_prompt_tokens > 1 and not request.num_output_tokens
        return state.offer.tokens if has_tail and not _is_exact(state.offer) else None

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        state = self.requests.get(request.request_id)
        if state is None or not state.awaits_blocks:
            return  # A later call for a request that another connector is loading.
        start, offer = state.num_cached_tokens, state.offer
        num_offered_tokens = self._num_offered_tokens(state)
        if num_external_tokens:
            self._plan_blocks(blocks, start, start + num_external_tokens, offer)
        # A recurrent state is right only for the length that it was offered for.
        cut_short = self._has_state and num_external_tokens < num_offered_tokens
        admission = Admission(
            resumed=state.was_admitted,
            num_offered_tokens=num_offered_tokens,
            num_external_tokens=num_external_tokens,
            num_uncached_tokens=request.num_tokens - 1 - start,
            fidelity="tiled" if cut_short and offer.fidelity == "exact" else offer.fidelity,
            decline_reason=state.decline_reason,
        )
        self.accounting.count(state.receipt, admission)
        state.awaits_blocks, state.was_admitted = False, True

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> FillMetadata:
        for request in list(self._holds):
            state = self.requests[request.request_id]
            # Its next token proves that the workers have written, however many steps are queued.
            if state.awaits_blocks or request.num_output_tokens > state.offered_at_output_tokens:
                self._release(request)
        plans = self._plan.take()
        if plans and scheduler_output.new_block_ids_to_zero:
            # The one field that vLLM lets a connector change.
            scheduler_output.new_block_ids_to_zero = blocks_left_to_zero(
                scheduler_output.new_block_ids_to_zero, plans, self._groups
            )
        # A step that schedules nothing can run while the cache is still asleep.
        redo = self._redo_startup_fill and scheduler_output.total_num_scheduled_tokens > 0
        self._redo_startup_fill &= not redo
        return FillMetadata(plans, redo)

    def request_finished(self, request: Request) -> dict[str, Any] | None:
        self._release(request)
        state = self.requests.pop(request.request_id, None)
        if state is None:
            return None
        receipt, strategy = asdict(state.receipt), self._config.strategy
        if state.params.passages and isinstance(strategy, Real):  # A recording's text is private.
            receipt["passages"] = strategy.texts().to_json()
        if state.params.scheduler:
            receipt["scheduler"] = self._prefill_rules
        return {"kvfill": receipt}

    def reset_cache(self) -> None:
        """A sleep frees every block and then resets the cache."""
        blocks_in_use = self._block_pool.get_usage() > 0
        if self._config.startup_fill and not (compat.WORKERS_HEAR_OF_WAKING or blocks_in_use):
            self._redo_startup_fill = True

    def _would_fill(self, state: RequestState) -> bool:
        return self._config.refill or not state.was_admitted

    def _num_offered_tokens(self, state: RequestState) -> int:
        return (
            max(0, state.offer.tokens - state.num_cached_tokens) if self._would_fill(state) else 0
        )

    def _state_of(self, request: Request) -> RequestState:
        state = self.requests.get(request.request_id)
        if state is None:
            state = self.requests[request.request_id] = self._new_state(request)
        if state.offered_at_output_tokens != request.num_output_tokens and not state.decline_reason:
            self._release(request)
            state.offered_at_output_tokens = request.num_output_tokens
            self._ask_strategy(request, state)
        return state

    def _new_state(self, request: Request) -> RequestState:
        state = RequestState(Receipt(self._config.strategy.name), reason_to_decline(request))
        try:
            params = params_of(request.kv_transfer_params)
        except KVFillError as error:
            state.receipt.error, state.decline_reason = (
                str(error)[:MAX_ERROR_CHARS],
                "invalid_params",
            )
            return state
        tail = params.uncached_prompt_tokens or self._config.uncached_prompt_tokens
        state.receipt.uncached_prompt_tokens = min(tail, request.num_prompt_tokens)
        if tail > 1 and tail >= request.num_prompt_tokens:
            state.decline_reason = state.decline_reason or "all_uncached"
        state.params = params
        return state

    def _ask_strategy(self, request: Request, state: RequestState) -> None:
        prompt, tail = request.prompt_token_ids, state.receipt.uncached_prompt_tokens
        if tail > 1 and not request.num_output_tokens:
            # To a strategy the prompt ends with the tail's first token, so none needs to know.
            prompt = prompt[: 1 - tail]
        asked = StrategyRequest(
            prompt=prompt,
            generated=request.num_output_tokens,
            adapter=request.lora_request.lora_name if request.lora_request else None,
        )
        # `key` is a cached property: carrying it over means that a prompt is hashed only once.
        if state.prompt_key is not None:
            vars(asked)["key"] = state.prompt_key
        try:
            state.offer = ask_offer(self._config.strategy, asked)
        except StrategyError as error:  # An exception here would kill the engine.
            self._decline(state, error)
        state.prompt_key = vars(asked).get("key")

    def _hold(self, request: Request, state: RequestState) -> None:
        held = ExitStack()
        try:
            with blamed_on(self._config.strategy, "hold"):
                held.enter_context(self._config.strategy.hold(state.offer))
            self._holds[request] = held
        except StrategyError as error:
            self._decline(state, error)

    def _release(self, request: Request) -> None:
        if held := self._holds.pop(request, None):
            try:
                with blamed_on(self._config.strategy, "hold"):
                    held.close()
            except StrategyError as error:
                self.accounting.warn_once(str(error), topic="strategy_error")

    def _decline(self, state: RequestState, error: StrategyError) -> None:
        changed = isinstance(error.__cause__, RecordingChangedError)
        state.offer = NO_OFFER
        state.decline_reason = "recording_changed" if changed else "strategy_error"
        # Each changed file is named, but a strategy could fail in new words for every request.
        self.accounting.warn_once(str(error), topic=None if changed else "strategy_error")

    def _plan_blocks(self, blocks: KVCacheBlocks, start: int, stop: int, offer: Offer) -> None:
        for group in self._groups:
            table = blocks.blocks[group.index]
            columns = columns_holding(group, start, stop, len(table))
            if columns.stop > len(table):
                self.accounting.warn_once(
                    f"KV group {group.index} holds fewer blocks than the context, so it is not "
                    "filled."
                )
                continue
            wanted = table[columns.start : columns.stop]
            block_ids = array("I", [block.block_id for block in wanted])
            self._plan.add(group, columns.start, np.frombuffer(block_ids, np.int32), offer)


def _prefill_rules(vllm_config: VllmConfig, groups: Sequence[Group]) -> dict[str, int]:
    """What a client needs to forecast first tokens, and no endpoint of vLLM's tells."""
    config = vllm_config.scheduler_config
    budget = config.max_num_scheduled_tokens or config.max_num_batched_tokens
    return {
        "token_budget": budget,
        "longest_chunk": min(budget, config.long_prefill_token_threshold or budget),
        "block_size": math.lcm(*(group.block_span for group in groups if group.is_positional)),
        "has_only_full_attention": all(group.kind == "full" for group in groups),
        # vLLM gives each rank of a model without experts a config that has no other ranks.
        "ranks_step_together": vllm_config.parallel_config.data_parallel_size > 1,
        "stages": vllm_config.parallel_config.pipeline_parallel_size,
    }


def _is_exact(offer: Offer) -> bool:
    return not offer.tokens or offer.fidelity == "exact"
