"""Which batches vLLM's scheduler can decode together to their end, with no preemption."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request

from kvfill.measure.backend import BatchShape

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class Capacity:
    """Ask it only while the scheduler is idle."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._config = scheduler.vllm_config
        self._tokens_per_step: int = 1 + scheduler.num_spec_tokens
        self._peaks: dict[tuple[int, int], int | None] = {}

    def exceeded_limit(self, shape: BatchShape) -> str | None:
        batch = sum(shape.prompt_lengths.values())
        for flag, most in self._request_limits().items():
            if batch > most:
                return flag
        # The scheduler admits a request beside others only if the watermark stays free.
        needed = self._manager.watermark_blocks if batch > 1 else 0
        if shape.may_prefill:
            needed += self._prefill_blocks(shape)
        for context, count in shape.prompt_lengths.items():
            if (peak := self._peak_blocks(context, shape.output_len)) is None:
                return "the KV cache"
            needed += count * peak
            if needed > self._free_blocks():
                return "the KV cache"
        return None

    def _request_limits(self) -> dict[str, int]:
        scheduling, speculation = self._config.scheduler_config, self._config.speculative_config
        draft_slots = speculation.max_num_new_slots_for_drafting if speculation else 0
        input_budget, budget = (
            scheduling.max_num_batched_tokens,
            self._scheduler.max_num_scheduled_tokens,
        )
        # Each stage has a part of the batch in hand, and the budgets are of one such part.
        stages = self._config.parallel_config.pipeline_parallel_size
        slots = self._tokens_per_step + draft_slots
        return {
            "--max-num-batched-tokens": input_budget // slots * stages,
            "--max-num-scheduled-tokens": budget // self._tokens_per_step * stages,
            "--max-num-seqs": scheduling.max_num_seqs,
            "--max-num-active-seqs": self._scheduler.max_num_active_reqs,
        }

    def _free_blocks(self) -> int:
        return int(self._manager.block_pool.get_num_free_blocks())

    def _peak_blocks(self, context: int, output_len: int) -> int | None:
        """The most blocks that one filled request holds, or None if even one does not fit."""
        length = min(context + output_len, self._scheduler.max_model_len)
        if (context, length) not in self._peaks:
            trial = Request("kvfill-trial", [0] * context, SamplingParams(max_tokens=1), None)
            try:
                self._peaks[context, length] = self._walk(trial, length)
            finally:
                self._manager.free(trial)
                self._manager.take_new_block_ids()  # Or the next step would zero them all.
        return self._peaks[context, length]

    def _walk(self, trial: Request, length: int) -> int | None:
        """Takes a request through vLLM's allocator, since each kind of group has its own rule.

        Drafts can be rejected anywhere, so it stops at every token. From each it schedules as
        many steps ahead as can be in flight, which count their drafts as accepted.
        """
        free, peak = self._free_blocks(), 0
        filled = trial.num_prompt_tokens - 1
        is_async = self._config.scheduler_config.async_scheduling
        for computed in range(filled, length - 1):
            # No step follows one that is sure to be the last.
            runs_ahead = is_async and computed < length - 2
            for steps_in_flight in range(self._config.max_concurrent_batches if runs_ahead else 1):
                in_flight = steps_in_flight * self._tokens_per_step
                room = self._scheduler.max_model_len - 1 - computed - in_flight
                if room <= 0:
                    break
                external = filled if computed + in_flight == filled else 0
                trial.num_computed_tokens = computed + in_flight - external
                trial.num_in_flight_tokens = in_flight
                blocks = self._manager.allocate_slots(
                    trial,
                    min(self._tokens_per_step, room),
                    num_external_computed_tokens=external,
                    num_lookahead_tokens=self._scheduler.num_lookahead_tokens,
                    delay_cache_blocks=True,
                    has_scheduled_reqs=bool(external),
                )
                if blocks is None:
                    return None
                peak = max(peak, free - self._free_blocks())
        return peak

    def _prefill_blocks(self, shape: BatchShape) -> int:
        """A bound on the blocks that windows and states keep only while a chunk is in flight."""
        budget = self._scheduler.max_num_scheduled_tokens
        steps = self._config.max_concurrent_batches
        per_request = sum(
            min(
                group.get_num_skipped_tokens(max(shape.prompt_lengths)) // group.block_size,
                cdiv(steps * budget, group.block_size) + 1,
            )
            for group in self._manager.coordinator.single_type_managers
        )
        prefilling = sum(shape.prompt_lengths.values())
        if not self._config.scheduler_config.long_prefill_token_threshold:
            # Prompts are then computed one after another.
            prefilling = min(prefilling, (steps + 1) * budget // min(shape.prompt_lengths) + 2)
        return int(prefilling * per_request)
