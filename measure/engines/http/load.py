"""The one load generator. It sends each request when it is due, and notes when which bytes came.

A batch is a schedule whose requests are all due at once. A profile says when /metrics is read,
and when to hang up.
"""

import asyncio
import gc
import math
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from time import perf_counter, thread_time
from typing import NamedTuple, TypeAlias

import aiohttp
import numpy as np

from kvfill.measure.engines.http.client import COMPLETIONS, Client
from kvfill.measure.engines.http.front_ends import FrontEnds

TICK_SECONDS = 0.05
Profile: TypeAlias = Callable[["LoadGenerator"], Coroutine[None, None, None]]


class Request(NamedTuple):
    client: Client
    body: Sequence[bytes]  # in parts, so that a long prompt is not copied for each attempt
    headers: Mapping[str, str]
    prompt_len: int
    output_len: int
    at: float = 0.0  # seconds after the start, or after the end of the request that it follows
    after: int | None = None  # that one's index


class Scrape(NamedTuple):
    answered_at: float
    seconds: float
    texts: list[bytes]


class Stagger(NamedTuple):
    """A request ended before all had begun."""

    num_started: int
    first_ended_at: float
    next_started_at: float


class LoadGenerator:
    """Its times are seconds since `began_at`, which is by `perf_counter`."""

    def __init__(
        self, front_ends: FrontEnds, requests: Sequence[Request], until: float = math.inf
    ) -> None:
        """No request is sent from `until` on."""
        self.front_ends, self.requests, self.until = front_ends, requests, until
        self.due_at, self.sent_at = (np.full(len(requests), math.inf) for _ in range(2))
        self.finished = np.zeros(len(requests), bool)
        self.reads: list[list[tuple[float, bytes]]] = [[] for _ in requests]
        self.scrapes: list[Scrape] = []
        self.stagger: Stagger | None = None
        self.num_due = self.num_sent = self.num_started = self.num_ended = 0
        self.tokens_in_flight = 0  # roughly
        self.began_at = self._heard_at = self._first_ended_at = 0.0
        self._followers: dict[int | None, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            self._followers[request.after].append(index)
        self._ticks: list[tuple[float, float]] = []  # the time, and the processor time used
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, profile: Profile) -> None:
        """Until the profile returns, a request fails, or the server stalls."""
        collects = gc.isenabled()
        gc.disable()
        try:
            self.front_ends.first.run(lambda session: self._run(session, profile))
        finally:
            if collects:
                gc.enable()

    def now(self) -> float:
        return perf_counter() - self.began_at

    def is_over(self) -> bool:
        return self.num_ended == self.num_due

    async def wait_until(self, holds: Callable[[], object]) -> None:
        """It is asked whenever a request has begun or ended."""
        while not holds():
            self._changed.clear()
            await self._changed.wait()

    async def scrape(self) -> None:
        if self.front_ends.has_metrics:
            asked_at = self.now()
            texts = await self.front_ends.read_metrics(self._session)
            self.scrapes.append(Scrape(self.now(), self.now() - asked_at, texts))

    def busy_share(self, start: float, end: float) -> float:
        """How much of this stretch the client spent computing. 0 if it is too short to tell."""
        ticks = [tick for tick in self._ticks if start <= tick[0] <= end]
        if len(ticks) < 2:
            return 0.0
        return (ticks[-1][1] - ticks[0][1]) / (ticks[-1][0] - ticks[0][0])

    async def _run(self, session: aiohttp.ClientSession, profile: Profile) -> None:
        self.began_at, self._session, self._changed = perf_counter(), session, asyncio.Event()
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._send_those_after(None, 0.0)
        self._spawn(self._watch())
        self._spawn(self._follow(profile))
        try:
            await self._done
        finally:
            self._done.cancel()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(self, profile: Profile) -> None:
        await profile(self)
        if not self._done.done():
            self._done.set_result(None)

    def _send_those_after(self, ended: int | None, now: float) -> None:
        def send(index: int) -> None:
            if not self._done.done():
                self._spawn(self._read(index))

        for index in self._followers[ended]:
            due = now + self.requests[index].at
            if due < self.until:
                self.due_at[index] = due
                self.num_due += 1
                if due > now:
                    asyncio.get_running_loop().call_later(due - self.now(), send, index)
                else:  # Timers with equal times keep no order.
                    send(index)

    async def _read(self, index: int) -> None:
        request, reads, tokens = self.requests[index], self.reads[index], 0
        self.sent_at[index] = self.now()
        self.num_sent += 1
        opening = request.client.open(self._session, COMPLETIONS, request.body, request.headers)
        async with opening as response:
            async for data in response.content.iter_any():
                now = perf_counter() - self.began_at
                reads.append((now, data))
                if b"data:" in data:  # A comment only keeps the connection alive.
                    self._heard_at = now
                    gained = 1 if tokens else self._started(request, now)
                    tokens += gained
                    self.tokens_in_flight += gained
        self.tokens_in_flight -= tokens
        self._first_ended_at = self._first_ended_at or self.now()
        self.finished[index] = True
        self.num_ended += 1
        self._send_those_after(index, self.now())
        self._changed.set()

    def _started(self, request: Request, now: float) -> int:
        """Returns the tokens that it holds."""
        if self.num_ended and not self.stagger:
            self.stagger = Stagger(self.num_started, self._first_ended_at, now)
        self.num_started += 1
        self._changed.set()
        return request.prompt_len + 1

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if error and not self._done.done():
            self._done.set_exception(error)

    async def _watch(self) -> None:
        client = self.front_ends.first
        while self.now() - self._heard_at < client.stall_seconds:
            self._ticks.append((self.now(), thread_time()))
            if self.num_sent == self.num_ended:  # An idle server has not stalled.
                self._heard_at = self.now()
            await asyncio.sleep(TICK_SECONDS)
        raise client.stalled("no token")


async def to_the_end(load: LoadGenerator) -> None:
    await load.wait_until(load.is_over)
