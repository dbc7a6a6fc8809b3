"""The power and the clock of this machine's NVIDIA GPUs, by NVML."""

import statistics
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import NamedTuple

from kvfill.measure.backend import Run
from kvfill.measure.engines.compat import nvml
from kvfill.measure.results.timer import steady_window

WATCH_SECONDS = 0.1


class PowerReading(NamedTuple):
    clock_mhz: float
    power_w: float


class Gpus:
    """Those that NVML knows: it has none on ROCm, for a MIG slice or on another machine."""

    def __init__(self, uuids: Iterable[str | None]) -> None:
        """By UUID, since NVML numbers cards in its own way."""
        self._handles: list[object] = []
        for uuid in filter(None, uuids):
            with suppress(nvml().NVMLError):
                nvml().nvmlInit()
                self._handles.append(nvml().nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))

    def read(self) -> PowerReading | None:
        """Of the slowest card, which sets the others' pace."""
        readings = []
        for handle in self._handles:
            with suppress(nvml().NVMLError):
                clock_mhz = nvml().nvmlDeviceGetClockInfo(handle, nvml().NVML_CLOCK_SM)
                # NVML's plain call gives a mean over a second, with the idle time before the run.
                (power,) = nvml().nvmlDeviceGetFieldValues(
                    handle, [nvml().NVML_FI_DEV_POWER_INSTANT]
                )
                if power.nvmlReturn == nvml().NVML_SUCCESS:
                    readings.append(PowerReading(clock_mhz, power.value.uiVal / 1000))
        return min(readings, default=None)

    @contextmanager
    def watched(self) -> Iterator[dict[float, PowerReading]]:
        """Yields the readings by `perf_counter`. It is for an engine in another process."""
        readings: dict[float, PowerReading] = {}
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(WATCH_SECONDS) and (reading := self.read()):
                readings[perf_counter()] = reading

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield readings
        finally:
            is_over.set()
            thread.join()


def mark_load(run: Run, readings: dict[float, PowerReading]) -> None:
    """Gives a run the medians of what was read during its timed steps."""
    if not (readings and (window := steady_window(run.timeline, len(run.token_ids)))):
        return
    timed = [each for at, each in readings.items() if window.start < at - run.sent_at <= window.end]
    if timed:
        run.clock_mhz, run.power_w = map(statistics.median, zip(*timed, strict=True))
