"""The scheduler half: which requests are filled, and which of their blocks."""

from array import array
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from kvfill.core.cache.resolver import Group
from kvfill.core.config import FillConfig
from kvfill.core.fill.plan import GroupPlan, PlanBuilder, columns_holding
from kvfill.core.fill.startup import filled_for_each_request, warn_of_config
from kvfill.core.vllm import compat
from kvfill.core.vllm.metrics import FillStats
from kvfill.core.vllm.reasons import REASONS, reason_to_decline
from kvfill.errors import StrategyError
from kvfill.log import logger
from kvfill.plugins import Fidelity, Offer, Request
from kvfill.plugins.checks import ask_offer, blamed_on

NO_OFFER = Offer(0, key=0)


@dataclass
class FillMetadata(KVConnectorMetadata):
    plans: list[GroupPlan] = field(default_factory=list)
    redo_startup_fill: bool = False


@dataclass
class Receipt:
    strategy: str
    tokens_filled: int = 0
    fidelity: Fidelity | None = None
    tokens_computed: int = 0
    refills: int = 0
    recomputes: int = 0
    not_filled: str | None = None


@dataclass
class Tracked:
    """A request, from its arrival until it finishes."""

    receipt: Receipt
    offer: Offer = NO_OFFER
    declined: str | None = None
    offered_at: int | None = None  # how many tokens it had generated when `offer` was made
    key: int | None = None  # its prompt's hash, if that was ever needed
    cached: int | None = None  # its local prefix hit, between being asked about and admitted
    admitted: bool = False


class ConnectorScheduler:
    def __init__(self, config: FillConfig, vllm_config: Any, kv_cache_config: Any) -> None:
        self.stats = FillStats()
        self.requests: dict[str, Tracked] = {}
        self._config = config
        groups = compat.describe_groups(vllm_config, kv_cache_config)
        self._groups = filled_for_each_request(config, groups)
        self._has_state = any(not group.is_positional for group in self._groups)
        self._state_groups = sum(group.kind == "state" for group in groups)
        self._plan = PlanBuilder()
        self._warned: set[object] = set()
        self._redo_startup_fill = False
        prefix_caching = vllm_config.cache_config.enable_prefix_caching
        self._guards_exact_kv = prefix_caching and "exact" in config.strategy.fidelities()
        with blamed_on(config.strategy, "start_scheduler"):
            config.strategy.start_scheduler()
        warn_of_config(config.strategy, prefix_caching)

    def bind(self, manager: Any) -> None:
        self._block_pool = manager.block_pool
        if manager.enable_caching:
            # When a load ends on a block boundary, vLLM takes two blocks for each recurrent group
            # after checking for one, and dies if the second is not there.
            manager.watermark_blocks = max(manager.watermark_blocks, self._state_groups)

    def arrive(self, request: Any) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None  # The scheduler reads it next, and would raise.
        offer = self._track(request).offer
        if self._guards_exact_kv and offer.tokens and offer.fidelity != "exact":
            # Otherwise an exact request could take approximate blocks from the prefix cache.
            request.cache_salt = f"kvfill-approximate:{request.cache_salt}"
            request.block_hashes.clear()
            request.update_block_hashes()

    def tokens_on_offer(self, request: Any, cached: int) -> int:
        """vLLM may ask again, trim the answer or drop it, so nothing is counted or planned here."""
        tracked = self._track(request)
        tracked.cached = cached
        if tracked.admitted and not self._config.refill:
            return 0
        return max(0, tracked.offer.tokens - cached)

    def admit(self, request: Any, blocks: Any, supplied: int) -> None:
        tracked = self.requests.get(request.request_id)
        if tracked is None or tracked.cached is None:
            return  # A later call for a request that another connector is loading.
        start = tracked.cached
        offered = self.tokens_on_offer(request, start)
        tracked.cached = None
        receipt, offer = tracked.receipt, tracked.offer
        # An offer that was dropped lost to the prefix cache or to another connector.
        computed = 0 if offered and not supplied else request.num_tokens - 1 - start - supplied
        receipt.tokens_filled += supplied
        receipt.tokens_computed += computed
        self.stats.add("tokens_filled", supplied)
        self.stats.add("tokens_computed", computed)

        if supplied:
            self._plan_blocks(blocks, start, start + supplied, offer.key or 0)
            # A recurrent state is right only for the length that it was offered for.
            cut_short = self._has_state and supplied < offered and offer.fidelity == "exact"
            if receipt.fidelity in (None, "exact"):
                receipt.fidelity = "tiled" if cut_short else offer.fidelity
        if tracked.admitted:
            self._count_resumption(receipt, supplied, computed)
        elif supplied:
            self.stats.add(f"requests_filled:{receipt.fidelity}")
        else:
            unwanted = "supplied_elsewhere" if offered else "nothing_to_fill"
            receipt.not_filled = (tracked.declined or "not_offered") if computed else unwanted
            self.stats.add(f"requests_not_filled:{receipt.not_filled}")
            if why := REASONS[receipt.not_filled]:
                self._warn_once(
                    f"a request runs a real prefill, because {why}. Later ones are only "
                    f"counted, as {receipt.not_filled}."
                )
        tracked.admitted = True

    def build_metadata(self, scheduler_output: Any) -> FillMetadata:
        # A step that schedules nothing can run while the cache is still asleep.
        redo = self._redo_startup_fill and scheduler_output.total_num_scheduled_tokens > 0
        self._redo_startup_fill &= not redo
        return FillMetadata(self._plan.take(), redo)

    def finish(self, request: Any) -> dict[str, Any] | None:
        tracked = self.requests.pop(request.request_id, None)
        return {"kvfill": asdict(tracked.receipt)} if tracked else None

    def note_cache_reset(self) -> None:
        """A sleep frees every block and then resets the cache."""
        blocks_in_use = self._block_pool.get_usage() > 0
        if self._config.startup_fill and not (compat.WORKERS_HEAR_OF_WAKING or blocks_in_use):
            self._redo_startup_fill = True

    def _track(self, request: Any) -> Tracked:
        tracked = self.requests.get(request.request_id)
        if tracked is None:
            tracked = Tracked(Receipt(self._config.strategy.name))
            tracked.declined = reason_to_decline(request)
            self.requests[request.request_id] = tracked
        if tracked.offered_at != request.num_output_tokens and not tracked.declined:
            tracked.offered_at = request.num_output_tokens
            self._ask_strategy(request, tracked)
        return tracked

    def _ask_strategy(self, request: Any, tracked: Tracked) -> None:
        asked = Request(
            prompt=request.prompt_token_ids,
            generated=request.num_output_tokens,
            adapter=request.lora_request.lora_name if request.lora_request else None,
        )
        # `key` is a cached property: carrying it over means that a prompt is hashed only once.
        if tracked.key is not None:
            vars(asked)["key"] = tracked.key
        try:
            tracked.offer = ask_offer(self._config.strategy, asked)
        except StrategyError as error:  # An exception here would kill the engine.
            tracked.offer, tracked.declined = NO_OFFER, "strategy_error"
            self._warn_once(str(error), topic="strategy_error")
        tracked.key = vars(asked).get("key")

    def _plan_blocks(self, blocks: Any, start: int, stop: int, key: int) -> None:
        for group in self._groups:
            table = blocks.blocks[group.index]
            columns = columns_holding(group, start, stop, len(table))
            if columns.stop > len(table):
                self._warn_once(_too_few_blocks(group))
                continue
            wanted = table[columns.start : columns.stop]
            block_ids = array("I", [block.block_id for block in wanted])
            self._plan.add(group, columns.start, np.frombuffer(block_ids, np.int32), key)

    def _count_resumption(self, receipt: Receipt, supplied: int, computed: int) -> None:
        if supplied:
            receipt.refills += 1
            self.stats.add("refills")
        elif computed:
            receipt.recomputes += 1
            self.stats.add("recomputes")

    def _warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            logger.warning("%s", message)


def _too_few_blocks(group: Group) -> str:
    return f"KV group {group.index} holds fewer blocks than the context, so it is not filled."
