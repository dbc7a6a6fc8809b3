"""Keeps what an engine core puts out, at as little cost to the timed step as can be."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from vllm.v1.engine import FinishReason

from kvfill.core.vllm.own_engine import own_counts
from kvfill.errors import EngineError
from kvfill.measure.backend import DraftEvent, Run, Timeline

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
    from vllm.v1.metrics.stats import SchedulerStats
    from vllm.v1.request import Request


class StepLog:
    """Flat lists of numbers: keeping each output would set off the garbage collector."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._request_ids: list[str] = []
        self._times: list[float] = []
        self._num_tokens: list[int] = []
        self._token_ids: list[int] = []
        self._num_cached_tokens: dict[str, int] = {}
        self._last_outputs: list[EngineCoreOutput] = []
        self._drafts: list[DraftEvent] = []
        self._graph_modes: list[str] = []  # of the steps in which every request was decoding
        self._counts: Counter[str] = Counter()
        self._first_preempted_at = math.inf
        self._cache_usage: float | None = None

    @property
    def is_steady(self) -> bool:
        """Whether every request is decoding."""
        all_started = len(self._num_cached_tokens) == len(self._requests)
        return all_started and not self._last_outputs and self._first_preempted_at == math.inf

    def add(self, time: float, step: EngineCoreOutputs) -> None:
        was_steady = self.is_steady
        for output in step.outputs:
            self._request_ids.append(output.request_id)
            self._num_tokens.append(len(output.new_token_ids))
            self._token_ids += output.new_token_ids
            if output.prefill_stats is not None:
                self._num_cached_tokens[output.request_id] = output.prefill_stats.num_cached_tokens
            if output.finish_reason is not None:
                self._last_outputs.append(output)
        self._times += [time] * len(step.outputs)
        if self._first_preempted_at == math.inf and self._preemptions():
            self._first_preempted_at = time
        if step.scheduler_stats is not None:
            self._add_stats(time, step.scheduler_stats, was_steady)

    def to_run(self, num_workers: int) -> Run:
        for output in self._last_outputs:
            if output.finish_reason != FinishReason.LENGTH:
                raise EngineError(f"the engine ended a request early: {output.finish_reason}")
        index_of = {request.request_id: index for index, request in enumerate(self._requests)}
        timeline = Timeline(
            request=np.array([index_of[name] for name in self._request_ids], np.int64),
            time=np.array(self._times, np.float64),
            num_tokens=np.array(self._num_tokens, np.int64),
            num_steps=np.ones(len(self._times)),
            until=self._first_preempted_at,
        )
        owners = np.repeat(timeline.request, timeline.num_tokens)
        by_request = np.array(self._token_ids, np.int64)[np.argsort(owners, kind="stable")]
        starts = np.cumsum(np.bincount(owners, minlength=len(index_of)))[:-1]
        receipts = [output.kv_transfer_params["kvfill"] for output in self._last_outputs]
        return Run(
            token_ids=[tokens.tolist() for tokens in np.split(by_request, starts)],
            timeline=timeline,
            drafts=self._drafts,
            prefilled_tokens=sum(
                max(0, request.num_prompt_tokens - 1 - self._num_cached_tokens[request.request_id])
                for request in self._requests
            ),
            preemptions=self._preemptions(),
            fidelities={receipt["fidelity"] for receipt in receipts if receipt["fidelity"]},
            fill_ms=self._counts["fill_seconds"] * 1000 / num_workers,
            counts=dict(self._counts),
            cache_usage=self._cache_usage,
            cuda_graph=self._ran_in_graphs(),
        )

    def _ran_in_graphs(self) -> bool | None:
        """In most steps: they can differ where the number of drafts does."""
        modes = self._graph_modes
        return 2 * modes.count("NONE") < len(modes) if modes else None

    def _preemptions(self) -> int:
        return sum([request.num_preemptions for request in self._requests])

    def _add_stats(self, time: float, stats: SchedulerStats, was_steady: bool) -> None:
        if self._cache_usage is None and self.is_steady:
            self._cache_usage = stats.kv_cache_usage
        if stats.kv_connector_stats:
            self._counts.update(own_counts(stats.kv_connector_stats))
        if drafts := stats.spec_decoding_stats:
            event = DraftEvent(time, drafts.num_draft_tokens, drafts.num_accepted_tokens)
            self._drafts.append(event)
        if stats.cudagraph_stats and was_steady:
            self._graph_modes.append(stats.cudagraph_stats.runtime_mode)
