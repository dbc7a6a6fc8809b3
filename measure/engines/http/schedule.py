"""Sends each request at its own time, whether or not the server keeps up."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import aiohttp
import numpy as np

from kvfill.measure.engines.http.client import COMPLETIONS
from kvfill.measure.engines.http.front_ends import FrontEnds
from kvfill.measure.engines.http.streams import TICK_SECONDS, Listener, Request

# /metrics is read about so often in a window, and also whenever the load reaches a new height.
SCRAPES, NEW_HEIGHT = 30, 1.03
# A scrape holds up the front end, so it is left alone for so many times as long after each.
REST = 10


class Timed(NamedTuple):
    request: Request
    prompt_len: int
    at: float
    after: int | None


class Scrape(NamedTuple):
    answered_at: float
    seconds: float
    texts: list[bytes]


class Schedule(Listener):
    """At `until` it hangs up on those that still decode. `lead` is when the timing starts."""

    def __init__(
        self, front_ends: FrontEnds, requests: Sequence[Timed], lead: float, until: float
    ) -> None:
        super().__init__(front_ends)
        self._requests, self._lead, self._until = requests, lead, until
        self._followers: dict[int | None, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            self._followers[request.after].append(index)
        self._open: set[int] = set()
        self._num_due = 0  # that are yet to be sent before the end
        self._tokens = 0  # of the requests that decode, roughly
        self.due_at, self.sent_at = (np.full(len(requests), math.inf) for _ in range(2))
        self.finished = np.zeros(len(requests), bool)
        self.reads: list[list[tuple[float, bytes]]] = [[] for _ in requests]
        self.scrapes: list[Scrape] = []
        self.seconds = 0.0

    def _start(self, session: aiohttp.ClientSession) -> None:
        self._send_those_after(None, session)
        self._spawn(self._keep_time(session))

    def _send_those_after(self, ended: int | None, session: aiohttp.ClientSession) -> None:
        def send(index: int) -> None:
            if not self._over.done():
                self._spawn(self._read(session, index))

        now = 0.0 if ended is None else self._now()
        for index in self._followers[ended]:
            if (due := now + self._requests[index].at) < self._until:
                self.due_at[index] = due
                self._num_due += 1
                asyncio.get_running_loop().call_later(due - self._now(), send, index)

    async def _read(self, session: aiohttp.ClientSession, index: int) -> None:
        (client, body, headers), prompt_len, _, _ = self._requests[index]
        reads, tokens = self.reads[index], 0
        self.sent_at[index] = self._now()
        self._num_due -= 1
        self._open.add(index)
        async with client.open(session, COMPLETIONS, body, headers) as response:
            async for data in response.content.iter_any():
                now = perf_counter() - self.began_at
                reads.append((now, data))
                if b"data:" in data:  # A comment only keeps the connection alive.
                    self._heard_at, gained = now, 1 if tokens else prompt_len
                    tokens += gained
                    self._tokens += gained
        self._tokens -= tokens
        self._open.remove(index)
        self.finished[index] = True
        self._send_those_after(index, session)

    async def _keep_time(self, session: aiohttp.ClientSession) -> None:
        period = (self._until - self._lead) / SCRAPES
        due, rests_until, highest = self._lead, self._lead, 0.0
        while (now := self._now()) < self._until and (self._open or self._num_due):
            if not self._open:  # An idle server has not stalled.
                self._heard_at = now
            is_wanted = now >= due or self._tokens > NEW_HEIGHT * highest
            if is_wanted and now >= rests_until:
                highest = max(highest, self._tokens)
                await self._scrape(session)
                due, rests_until = now + period, now + REST * (self._now() - now)
            await asyncio.sleep(min(TICK_SECONDS, self._until - self._now()))
        self.seconds = min(now, self._until)
        await self._scrape(session)
        self._finish()

    async def _scrape(self, session: aiohttp.ClientSession) -> None:
        if self._front_ends.has_metrics:
            asked_at = self._now()
            texts = await self._front_ends.read_metrics(session)
            self.scrapes.append(Scrape(self._now(), self._now() - asked_at, texts))
