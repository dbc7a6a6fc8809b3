"""Streams one batch. While it decodes, the client only notes when which bytes came."""

import asyncio
import gc
from collections.abc import Coroutine, Mapping, Sequence
from time import perf_counter, thread_time
from typing import NamedTuple

import aiohttp

from kvfill.measure.engines.http.answers import Answer, read_answer
from kvfill.measure.engines.http.client import COMPLETIONS, Client
from kvfill.measure.engines.http.front_ends import FrontEnds

TICK_SECONDS = 0.05


class Request(NamedTuple):
    client: Client
    body: Sequence[bytes]  # in parts, so that a long prompt is not copied for each attempt
    headers: Mapping[str, str]


class Stagger(NamedTuple):
    """A request ended before all had begun. Times are seconds since the batch was sent."""

    num_started: int
    first_ended_at: float
    next_started_at: float


class Listener:
    """Runs the tasks that read streams until `_finish`, one of them fails, or the server stalls."""

    def __init__(self, front_ends: FrontEnds) -> None:
        self._front_ends, self._client = front_ends, front_ends.first
        self.began_at = 0.0  # by `perf_counter`. Every other time counts from there.
        self._heard_at = 0.0
        self._ticks: list[tuple[float, float]] = []  # the time, and the processor time used
        self._tasks: set[asyncio.Task[None]] = set()

    def listen(self) -> None:
        collects = gc.isenabled()
        gc.disable()
        try:
            self._client.run(self._run)
        finally:
            if collects:
                gc.enable()

    def busy_share(self, start: float, end: float) -> float:
        """How much of this stretch the client spent computing. 0 if it is too short to tell."""
        ticks = [tick for tick in self._ticks if start <= tick[0] <= end]
        if len(ticks) < 2:
            return 0.0
        return (ticks[-1][1] - ticks[0][1]) / (ticks[-1][0] - ticks[0][0])

    def _start(self, session: aiohttp.ClientSession) -> None:
        raise NotImplementedError

    def _is_finished(self) -> bool:
        """It is asked whenever a task has ended."""
        return False

    def _now(self) -> float:
        return perf_counter() - self.began_at

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)

    def _finish(self) -> None:
        if not self._over.done():
            self._over.set_result(None)

    async def _run(self, session: aiohttp.ClientSession) -> None:
        self.began_at = perf_counter()
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._start(session)
        self._spawn(self._watch())
        try:
            await self._over
        finally:
            self._over.cancel()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if error and not self._over.done():
            self._over.set_exception(error)
        elif self._is_finished():
            self._finish()

    async def _watch(self) -> None:
        while (now := self._now()) - self._heard_at < self._client.stall_seconds:
            self._ticks.append((now, thread_time()))
            await asyncio.sleep(TICK_SECONDS)
        raise self._client.stalled("no token")


class Streams(Listener):
    """With `together`, a request that ends before all have begun makes it hang up.

    It first waits for one more to begin, since that tells a limit from a slow admission.
    """

    def __init__(self, front_ends: FrontEnds, requests: Sequence[Request], together: bool) -> None:
        super().__init__(front_ends)
        self._requests, self._together = requests, together
        self._reads: dict[int, list[tuple[float, bytes]]] = {}  # of those that have ended
        self._first_ended_at = 0.0
        self._num_started = 0
        self.stagger: Stagger | None = None
        # /metrics once all had begun and once the first had ended, and when the first was read.
        self.scrapes: list[list[bytes]] = []
        self.scraped_at = 0.0

    def run(self, max_tokens: int) -> list[Answer]:
        """The answer of each request that ended, in their order."""
        self.listen()
        return [
            read_answer(self._requests[index].client, self._reads.pop(index), max_tokens)
            for index in sorted(self._reads)
        ]

    def _start(self, session: aiohttp.ClientSession) -> None:
        self._all_started, self._one_ended = asyncio.Event(), asyncio.Event()
        for index in range(len(self._requests)):
            self._spawn(self._read(session, index))
        self._is_scraping = self._together and self._front_ends.has_metrics
        if self._is_scraping:
            self._spawn(self._scrape(session))

    def _is_finished(self) -> bool:
        awaits_a_scrape = self._is_scraping and self._all_started.is_set()
        return len(self._reads) == len(self._requests) and not awaits_a_scrape

    async def _read(self, session: aiohttp.ClientSession, index: int) -> None:
        client, body, headers = self._requests[index]
        reads: list[tuple[float, bytes]] = []
        has_started = False
        async with client.open(session, COMPLETIONS, body, headers) as response:
            async for data in response.content.iter_any():
                now = perf_counter() - self.began_at
                reads.append((now, data))
                if b"data:" in data:  # A comment only keeps the connection alive.
                    self._heard_at = now
                    if not has_started:
                        has_started = True
                        self._on_start(now)
        if not self._reads:
            self._first_ended_at = self._now()
            self._one_ended.set()
        self._reads[index] = reads

    def _on_start(self, now: float) -> None:
        if self._together and self._reads and not self._over.done():
            self.stagger = Stagger(self._num_started, self._first_ended_at, now)
            self._finish()
        self._num_started += 1
        if self._num_started == len(self._requests):
            self._all_started.set()

    async def _scrape(self, session: aiohttp.ClientSession) -> None:
        """Just outside the timed steps, since a scrape holds up the front end."""
        await self._all_started.wait()
        self.scrapes.append(await self._front_ends.read_metrics(session))
        self.scraped_at = self._now()
        await self._one_ended.wait()
        self.scrapes.append(await self._front_ends.read_metrics(session))
        self._is_scraping = False
