"""Follows a worker through the steps of an untimed run, with the profiler or counting experts."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.profiler import ProfilerActivity, profile

from kvfill.measure.engines.compat import (
    APPLY_EXPERTS,
    STEP_BEGINS,
    replaced,
    uncompiled,
    without_cuda_graphs,
)
from kvfill.measure.engines.local.probes import chosen_experts
from kvfill.measure.explain.inventory import models_of
from kvfill.measure.explain.parts import Span, less_the_profilers_time, parts_ms
from kvfill.measure.explain.step import reason
from kvfill.measure.explain.weights import expert_bytes, expert_layers

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.worker_base import WorkerBase

ATTRIBUTE = "kvfill_watch"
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


class Watch:
    """`steps` are those to watch, counted from the first in which the whole batch decodes."""

    def __init__(self, worker: WorkerBase, steps: range, counts_experts: bool) -> None:
        self.is_steady = False
        self._is_gpu = worker.device.type != "cpu"
        self._is_stage = worker.vllm_config.parallel_config.pipeline_parallel_size > 1
        self._steps, self._step = steps, 0
        self._is_watching = False
        self._pacer: str | None = None  # A step begins whenever this request has its turn.
        self._microbatches = self._tokens = self._expert_bytes = 0
        self._tallies: list[Tally] = []
        self._bare_ms: list[float] = []  # the steps that were not watched
        self._bare_since: float | None = None
        self._unseen: set[Module] = set()
        self._profiler: profile | None = None
        self._why_no_parts: str | None = None
        self._why_no_experts: str | None = None
        with ExitStack() as restore:
            begin = self._tallying(getattr(worker, STEP_BEGINS))
            restore.enter_context(replaced(worker, STEP_BEGINS, begin))
            if counts_experts:
                self._count_experts(worker, restore)
            else:
                # On a GPU, recording the host's operators too would slow the launches.
                activity = ProfilerActivity.CUDA if self._is_gpu else ProfilerActivity.CPU
                self._profiler = profile(activities=[activity])
            self._restore = restore.pop_all()

    def remove(self) -> Seen | None:
        """None if it saw no whole step."""
        self._set_watching(False)
        self._restore.close()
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
        unseen = "the model's layers choose their experts out of sight" if self._unseen else None
        why_no_experts = self._why_no_experts or unseen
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

    def _tallying(self, begin: Callable[..., Any]) -> Callable[..., Any]:
        def tallied(scheduler_output: SchedulerOutput) -> Any:
            if self.is_steady and (scheduled := scheduler_output.num_scheduled_tokens):
                self._pacer = self._pacer or next(iter(scheduled))
                if self._pacer in scheduled:
                    self._begin_step()
                self._microbatches += 1
                self._tokens += scheduler_output.total_num_scheduled_tokens
            return begin(scheduler_output)

        return tallied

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
        """It is called within a step, so an error of the profiler must not leave it."""
        was_watching, self._is_watching = self._is_watching, is_watching
        if self._profiler and is_watching != was_watching:
            try:
                (self._profiler.start if is_watching else self._profiler.stop)()
            except Exception as error:
                self._profiler, self._why_no_parts = None, f"the profiler failed: {reason(error)}"

    def _count_experts(self, worker: WorkerBase, restore: ExitStack) -> None:
        restore.enter_context(without_cuda_graphs())
        for model in models_of(worker):
            if not self._is_gpu:
                restore.enter_context(uncompiled(model))
            for layer in expert_layers(model):
                self._unseen.add(layer)
                restore.enter_context(replaced(layer, APPLY_EXPERTS, self._counting(layer)))

    def _counting(self, layer: Module) -> Callable[..., Any]:
        apply = getattr(layer, APPLY_EXPERTS)

        def counted(*args: Any, **kwargs: Any) -> Any:
            # An error that left here would end the engine.
            if self._is_watching and not self._why_no_experts:
                try:
                    self._expert_bytes += expert_bytes(layer, chosen_experts(layer, kwargs))
                    self._unseen.discard(layer)
                except Exception as error:
                    self._why_no_experts = f"counting the chosen experts failed: {reason(error)}"
            return apply(*args, **kwargs)

        return counted


def attach(worker: WorkerBase, steps: range, counts_experts: bool) -> None:
    setattr(worker, ATTRIBUTE, Watch(worker, steps, counts_experts))


def set_steady(worker: WorkerBase, is_steady: bool) -> None:
    getattr(worker, ATTRIBUTE).is_steady = is_steady


def detach(worker: WorkerBase) -> Seen | None:
    watch: Watch = vars(worker).pop(ATTRIBUTE)
    return watch.remove()
