"""Lets the requests of a Mamba hybrid share a prefix, as they do on a decode instance.

The prefix cache seldom has a recurrent state where a shared prefix ends. vLLM shares the attention
blocks all the same, provided that the connector loads something, since a load brings the state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kvfill.core.cache.resolver import Group

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.request import Request


def leave_something_to_fill(
    manager: KVCacheManager, groups: Sequence[Group], offered_tokens: Callable[[Request], int]
) -> None:
    """Changes the manager's lookup, so that the hit which the connector is told of is the one used.

    With nothing to load, vLLM would go back to the last cached state unannounced, and prefill.
    """
    look_up = manager.get_computed_blocks_for_connector
    block_size = manager.coordinator.scheduler_block_size
    attention = [group for group in groups if group.is_positional]

    def hit_of(request: Request, *limits: Any) -> tuple[KVCacheBlocks, int, int, bool]:
        blocks, hit, junction, lacks_state = look_up(request, *limits)
        if not lacks_state:
            return blocks, hit, junction, False
        offered = offered_tokens(request)
        # A sliding window may lack the prefix too, and a fill writes only what follows the hit.
        is_whole = all(len(blocks.blocks[g.index]) * g.block_span >= hit for g in attention)
        if hit > offered or not is_whole:
            blocks, hit, junction = manager.get_computed_blocks(request, *limits)
            return blocks, hit, junction, False
        if hit == offered:
            hit = (hit - 1) // block_size * block_size
            blocks = manager.truncate_computed_blocks(blocks, hit)
        return blocks, hit, junction, True

    manager.get_computed_blocks_for_connector = hit_of
