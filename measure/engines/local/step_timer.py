"""A step's time by the GPU's own clock."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from kvfill.measure.backend import DeviceEvent
from kvfill.measure.engines.compat import STEP_BEGINS, STEP_ENDS
from kvfill.measure.engines.local.hooks import Hook

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase


class StepTimer(Hook[list[DeviceEvent]]):
    """Puts an event on the worker's stream before and after each step, and never waits for one."""

    def install(self, worker: WorkerBase) -> None:
        self._started: tuple[float, torch.Event] | None = None
        self._steps: list[tuple[float, torch.Event, torch.Event]] = []
        if worker.device.type == "cuda":
            self.wrap(worker, STEP_BEGINS, self._begin)
            self.wrap(worker, STEP_ENDS, self._end)

    def found(self) -> list[DeviceEvent]:
        """Their times are by `perf_counter`, which is the same in all of a machine's processes."""
        if self._steps:
            self._steps[-1][2].synchronize()
        return [DeviceEvent(time, start.elapsed_time(stop)) for time, start, stop in self._steps]

    def _begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A turn that schedules no token has no end, so the next one takes its place.
        self._started = perf_counter(), _recorded_event()
        return begin(*args, **kwargs)

    def _end(self, end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = end(*args, **kwargs)
        if self._started:
            self._steps.append((*self._started, _recorded_event()))
        return output


def _recorded_event() -> torch.Event:
    event = torch.Event("cuda", enable_timing=True)
    event.record()
    return event
