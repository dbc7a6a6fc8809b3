"""The real client and a scripted server on one event loop, whose clock jumps whenever both wait.

So a minute of traffic over HTTP takes a moment, and gives the same times on a busy machine.
"""

import asyncio
import selectors
from contextlib import contextmanager
from types import SimpleNamespace

from kvfill.measure.engines.http import backend, front_ends, load, probe, replay
from tests.support import scripted_server

# Reading the clock moves it, as it does a real one. No two events then have the same time.
READING_SECONDS = 1e-7


class Clock(selectors.DefaultSelector):
    now = 0.0

    def read(self):
        self.now += READING_SECONDS
        return self.now

    def select(self, timeout=None):
        if not (events := super().select(0)):
            self.now += timeout
        return events


@contextmanager
def on_a_virtual_clock(monkeypatch, server):
    loop = asyncio.SelectorEventLoop(clock := Clock())
    loop.time = clock.read

    def sleep(seconds):
        if loop.is_running():
            clock.now += seconds
        else:
            loop.run_until_complete(asyncio.sleep(seconds))

    time = SimpleNamespace(perf_counter=clock.read, monotonic=clock.read, sleep=sleep)
    with monkeypatch.context() as patch:
        for module in (backend, front_ends, replay, probe, scripted_server):
            patch.setattr(module, "time", time)
        patch.setattr(load, "perf_counter", clock.read)
        patch.setattr(load, "thread_time", lambda: 0.0)
        patch.setattr(asyncio, "run", loop.run_until_complete)
        started = loop.create_future()
        serving = loop.create_task(server.serve(started.set_result))
        loop.run_until_complete(started)
        try:
            yield clock
        finally:
            server.is_stopping = True
            loop.run_until_complete(serving)
            loop.close()
