"""A step's time by the GPU's own clock.

Each function that takes a worker runs in it, and does nothing on another kind of device.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from kvfill.measure.backend import DeviceEvent
from kvfill.measure.engines.compat import STEP_BEGINS, STEP_ENDS

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase

ATTRIBUTE = "kvfill_step_timer"


class StepTimer:
    """Puts an event on the worker's stream before and after each step, and never waits for one."""

    def __init__(self, worker: WorkerBase) -> None:
        self._worker = worker
        self._begin, self._end = getattr(worker, STEP_BEGINS), getattr(worker, STEP_ENDS)
        self._started: tuple[float, torch.Event] | None = None
        self._steps: list[tuple[float, torch.Event, torch.Event]] = []
        self._install(self._timed_begin, self._timed_end)

    def remove(self) -> list[DeviceEvent]:
        self._install(self._begin, self._end)
        if self._steps:
            self._steps[-1][2].synchronize()
        return [DeviceEvent(time, start.elapsed_time(stop)) for time, start, stop in self._steps]

    def _install(self, begin: Callable[..., Any], end: Callable[..., Any]) -> None:
        setattr(self._worker, STEP_BEGINS, begin)
        setattr(self._worker, STEP_ENDS, end)

    def _timed_begin(self, *args: Any, **kwargs: Any) -> Any:
        # A turn that schedules no token has no end, so the next one takes its place.
        self._started = perf_counter(), _recorded_event()
        return self._begin(*args, **kwargs)

    def _timed_end(self, *args: Any, **kwargs: Any) -> Any:
        output = self._end(*args, **kwargs)
        if self._started:
            self._steps.append((*self._started, _recorded_event()))
        return output


def _recorded_event() -> torch.Event:
    event = torch.Event("cuda", enable_timing=True)
    event.record()
    return event


def start_timing(worker: WorkerBase) -> None:
    if worker.device.type == "cuda":
        setattr(worker, ATTRIBUTE, StepTimer(worker))


def stop_timing(worker: WorkerBase) -> list[DeviceEvent]:
    """Their times are by `perf_counter`, which is the same in all of a machine's processes."""
    if worker.device.type != "cuda":
        return []
    timer: StepTimer = getattr(worker, ATTRIBUTE)
    return timer.remove()
