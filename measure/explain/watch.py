"""Follows a worker through the steps of an untimed run, with the profiler or counting experts."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.profiler import ProfilerActivity, profile

from kvfill.measure.engines.compat import (
    STEP_BEGINS,
)
from kvfill.measure.engines.local.hooks import Hook
from kvfill.measure.explain.inventory import models_of
from kvfill.measure.explain.parts import Span, less_the_profilers_time, parts_ms
from kvfill.measure.explain.step import reason
from kvfill.measure.explain.weights import expert_bytes, expert_layers

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.worker_base import WorkerBase

# The profiler misses the kernels that were already launched, and its first steps are slow.
WARM_UP_STEPS = 3


class Tally(NamedTuple):
    """What a worker had done when a step began."""

    time_ns: int = 0
    microbatches: int = 0
    tokens: int = 0
    expert_bytes: int = 0


class Seen(NamedTuple):
    """The mean of a run's steps on one worker."""

    microbatches: float
    tokens: float
    expert_bytes: float
    why_no_experts: str | None
    parts_ms: dict[str, float]
    why_no_parts: str | None


class Watch(Hook[Seen | None]):
    """`steps` are those to watch, counted from the first in which the whole batch decodes."""

    def __init__(self, steps: range, counts_experts: bool) -> None:
        super().__init__()
        self._counts_experts = counts_experts
        self._steps, self._step = steps, 0
        self._is_watching = self._is_paused = False
        self._pacer: str | None = None  # A step begins whenever this request has its turn.
        self._microbatches = self._tokens = self._expert_bytes = 0
        self._tallies: list[Tally] = []
        self._bare_ms: list[float] = []  # the steps that were not watched
        self._bare_since: float | None = None
        self._unseen: set[Module] = set()
        self._profiler: profile | None = None
        self._why_no_parts: str | None = None

    def install(self, worker: WorkerBase) -> None:
        self._is_gpu = worker.device.type != "cpu"
        self._is_stage = worker.vllm_config.parallel_config.pipeline_parallel_size > 1
        self.wrap(worker, STEP_BEGINS, self._tally)
        if self._counts_experts:
            models = models_of(worker)
            self._unseen = {layer for model in models for layer in expert_layers(model)}
            self.watch_experts(worker, models, lambda: self._is_watching, self._count)
        else:
            # On a GPU, recording the host's operators too would slow the launches.
            activity = ProfilerActivity.CUDA if self._is_gpu else ProfilerActivity.CPU
            self._profiler = profile(activities=[activity])

    def found(self) -> Seen | None:
        """None if it saw no whole step."""
        self._set_watching(False)
        if self._profiler and self._is_paused:
            self._guarded(self._profiler.stop)
        # With async scheduling, the last step was sent before the first request ended.
        tallies = self._tallies[:-1] if len(self._tallies) > 2 else self._tallies
        tallies = tallies[min(WARM_UP_STEPS, len(tallies) // 3) :]
        if len(tallies) < 2:
            return None
        _, microbatches, tokens, experts = (
            (last - first) / (len(tallies) - 1)
            for first, last in zip(tallies[0], tallies[-1], strict=True)
        )
        parts = self._parts([tally.time_ns for tally in tallies])
        parts = less_the_profilers_time(parts, self._bare_ms)
        why_no_experts = None
        if self.router_error:
            why_no_experts = f"counting the chosen experts failed: {reason(self.router_error)}"
        elif self._unseen:
            why_no_experts = "the model's layers choose their experts out of sight"
        return Seen(microbatches, tokens, experts, why_no_experts, parts, self._why_no_parts)

    def _parts(self, starts_ns: list[int]) -> dict[str, float]:
        if self._profiler is None:
            return {}
        device = "CUDA" if self._is_gpu else "CPU"
        profiler: Any = self._profiler.profiler
        # The raw events: `events()` would first build a tree of them, which takes seconds.
        spans = [
            Span(event.name(), event.start_ns(), event.end_ns(), event.start_thread_id())
            for event in profiler.kineto_results.events()
            if event.device_type().name == device and not event.is_user_annotation()
        ]
        if not any(starts_ns[0] <= span.start_ns < starts_ns[-1] for span in spans):
            self._why_no_parts = "the profiler saw no kernel, as when another one is attached"
            return {}
        return parts_ms(spans, starts_ns, self._is_gpu, self._is_stage)

    def _tally(self, begin: Callable[..., Any], scheduler_output: SchedulerOutput) -> Any:
        scheduled = scheduler_output.num_scheduled_tokens
        if self.is_steady and scheduled:
            self._pacer = self._pacer or next(iter(scheduled))
            if self._pacer in scheduled:
                self._begin_step()
            self._microbatches += 1
            self._tokens += scheduler_output.total_num_scheduled_tokens
        return begin(scheduler_output)

    def _begin_step(self) -> None:
        if self._bare_since is not None:
            self._bare_ms.append((time.perf_counter() - self._bare_since) * 1000)
        self._set_watching(self._step in self._steps)
        is_bare = not self._is_watching and self._step >= WARM_UP_STEPS
        self._bare_since = time.perf_counter() if is_bare else None
        self._step += 1
        if self._is_watching:
            # The profiler's clock is this one, and not `perf_counter`.
            done = self._microbatches, self._tokens, self._expert_bytes
            self._tallies.append(Tally(time.time_ns(), *done))

    def _set_watching(self, is_watching: bool) -> None:
        was_watching, self._is_watching = self._is_watching, is_watching
        if not self._profiler or is_watching == was_watching:
            return
        if is_watching:
            self._guarded(self._profiler.start)
        elif self._is_stage and not self._is_gpu:
            # A stage's send ends in its next step, and would write into a stopped profiler's
            # freed memory. So it only pauses until the run is over.
            self._is_paused = True
            self._guarded(self._profiler.toggle_collection_dynamic, False, [ProfilerActivity.CPU])
        else:
            self._guarded(self._profiler.stop)

    def _guarded(self, call: Callable[..., object], *args: object) -> None:
        """It is called within a step, so an error of the profiler must not leave it."""
        try:
            call(*args)
        except Exception as error:
            self._profiler, self._why_no_parts = None, f"the profiler failed: {reason(error)}"

    def _count(self, layer: Module, experts: Tensor) -> None:
        self._expert_bytes += expert_bytes(layer, experts)
        self._unseen.discard(layer)
