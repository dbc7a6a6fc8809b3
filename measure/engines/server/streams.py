"""Streams one batch. While it decodes, the client only notes when which bytes came."""

import asyncio
import gc
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import aiohttp

from kvfill.measure.engines.server.client import Client, ServerError, StatusError
from kvfill.measure.stats.stream_timing import Arrival

PATH = "/v1/completions"
TICK_SECONDS = 0.05


class Request(NamedTuple):
    body: bytes
    headers: Mapping[str, str]


@dataclass
class Answer:
    """One request's whole stream."""

    arrivals: list[Arrival] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # if they were asked for
    receipt: dict[str, Any] | None = None
    fingerprint: str = ""
    finish_reason: str | None = None


class Streams:
    """With `together`, it hangs up if a request ends before all have begun."""

    def __init__(
        self, client: Client, requests: Sequence[Request], max_tokens: int, together: bool
    ) -> None:
        self._client, self._requests = client, requests
        self._max_tokens, self._together = max_tokens, together
        self._sent_at = self._heard_at = 0.0
        self._ticks: list[tuple[float, float]] = []  # the time, and the processor time used
        self.answers: dict[int, Answer] = {}
        self.num_started = 0
        self.seconds = 0.0
        # /metrics once all have begun, and when that was over.
        self.metrics_text, self.scraped_at = b"", 0.0

    def run(self, scrape: bool) -> None:
        collects = gc.isenabled()
        gc.disable()
        try:
            self._client.run(lambda session: self._run(session, scrape))
        finally:
            if collects:
                gc.enable()

    def busy_share(self, start: float, end: float) -> float:
        """How much of this stretch the client spent computing. 0 if it is too short to tell."""
        ticks = [tick for tick in self._ticks if start <= tick[0] <= end]
        if len(ticks) < 2:
            return 0.0
        return (ticks[-1][1] - ticks[0][1]) / (ticks[-1][0] - ticks[0][0])

    async def _run(self, session: aiohttp.ClientSession, scrape: bool) -> None:
        self._sent_at = self._heard_at = perf_counter()
        self._all_started = asyncio.Event()
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        work = [self._read(session, index) for index in range(len(self._requests))]
        tasks = list(map(asyncio.create_task, [*work, self._watch()]))
        if scrape:
            tasks.append(asyncio.create_task(self._scrape(session)))
        for task in tasks:
            task.add_done_callback(self._on_done)
        try:
            await self._ended
        finally:
            self.seconds = perf_counter() - self._sent_at
            self._ended.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if self._ended.done():
            return
        if error:
            self._ended.set_exception(error)
        elif len(self.answers) == len(self._requests) or (
            self._together and not self._all_started.is_set()
        ):
            self._ended.set_result(None)

    async def _read(self, session: aiohttp.ClientSession, index: int) -> None:
        reads: list[tuple[float, bytes]] = []
        has_started = False
        async with self._client.open(session, PATH, *self._requests[index]) as response:
            async for data in response.content.iter_any():
                now = perf_counter()
                reads.append((now, data))
                if b"data:" in data:  # A comment only keeps the connection alive.
                    self._heard_at = now
                    if not has_started:
                        has_started = True
                        self.num_started += 1
                        if self.num_started == len(self._requests):
                            self._all_started.set()
        try:
            self.answers[index] = self._parse(reads)
        except (LookupError, TypeError, AttributeError):
            raise self._client.unexpected(PATH, reads[0][1]) from None

    async def _watch(self) -> None:
        while (now := perf_counter()) - self._heard_at < self._client.stall_seconds:
            self._ticks.append((now - self._sent_at, thread_time()))
            await asyncio.sleep(TICK_SECONDS)
        raise self._client.stalled("no token")

    async def _scrape(self, session: aiohttp.ClientSession) -> None:
        await self._all_started.wait()
        try:
            self.metrics_text = await self._client.read(session, "/metrics")
        except StatusError:
            return
        self.scraped_at = perf_counter() - self._sent_at

    def _parse(self, reads: Sequence[tuple[float, bytes]]) -> Answer:
        answer, rest, total = Answer(), b"", 0
        for time, data in reads:
            *lines, rest = (rest + data).split(b"\n")
            totals = [total]
            for line in lines:
                if line.startswith(b"data:") and (text := line[5:].strip()) != b"[DONE]":
                    totals.append(self._add_chunk(answer, text, totals[-1]))
            if chunks := sum(after > before for before, after in itertools.pairwise(totals)):
                answer.arrivals.append(Arrival(time - self._sent_at, totals[-1] - total, chunks))
            total = totals[-1]
        if not total:
            raise self._client.unexpected(PATH, reads[0][1] if reads else "an empty stream")
        if total != self._max_tokens:
            why = self._client.quote(answer.finish_reason or "the stream just ended")
            raise ServerError(
                f"the server at {self._client.url} gave a request {total} tokens, and "
                f"{self._max_tokens} were asked for ({why})"
            )
        return answer

    def _add_chunk(self, answer: Answer, text: bytes, total: int) -> int:
        """Returns the request's tokens so far."""
        chunk = self._client.parse(text, PATH)
        if error := chunk.get("error"):
            words = self._client.quote(error.get("message") if isinstance(error, dict) else error)
            raise ServerError(f"the server at {self._client.url} failed a request: {words}")
        answer.fingerprint = str(chunk.get("system_fingerprint") or answer.fingerprint)
        if receipt := (chunk.get("kv_transfer_params") or {}).get("kvfill"):
            answer.receipt = dict(receipt.items())
        counted = (chunk.get("usage") or {}).get("completion_tokens")
        if not chunk["choices"]:
            if counted not in (None, total):
                raise ServerError(
                    f"the server at {self._client.url} puts several tokens in a chunk, and does "
                    "not say how many: it must honour stream_options.continuous_usage_stats"
                )
            return total
        choice = chunk["choices"][0]
        answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
        answer.token_ids += choice.get("token_ids") or ()
        return int(total + len(choice.get("token_ids") or [0]) if counted is None else counted)
