"""Times fills without making the host wait for a device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._seconds = 0.0
        self._in_flight: deque[tuple[torch.Event, torch.Event]] = deque()

    @contextmanager
    def timing(self) -> Iterator[None]:
        if self._on_gpu:
            start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
            start.record()
            yield
            stop.record()
            self._in_flight.append((start, stop))
        else:
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started

    def take(self) -> float:
        """Seconds since the last call. A fill that the device has not finished counts later."""
        while self._in_flight and self._in_flight[0][1].query():
            start, stop = self._in_flight.popleft()
            self._seconds += start.elapsed_time(stop) / 1000
        seconds, self._seconds = self._seconds, 0.0
        return seconds
