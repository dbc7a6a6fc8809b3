"""A deployment's front ends, which ranks lie behind each, and whether their metrics hold."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import aiohttp

from kvfill.measure.engines.http.client import Client, ServerError, StatusError
from kvfill.measure.engines.http.metrics import Metrics

# Metrics follow the tokens, and aborts follow a hang-up, within this.
METRICS_LAG_SECONDS = 3.0
# A balancer may hand each scrape to another server. By chance, this many in a row do not agree.
SCRAPES_TO_AGREE = 10


class Route(NamedTuple):
    """How a request reaches one data-parallel rank."""

    client: Client
    headers: dict[str, str]


class FrontEnds:
    def __init__(self, clients: Sequence[Client]) -> None:
        self.clients, self.first = clients, clients[0]
        self.has_metrics = True  # until `distrust`
        self._latest = self._scrape()

    @property
    def routes(self) -> list[Route]:
        """vLLM's header counts only the ranks of the front end that gets it."""
        return [
            Route(client, {"X-data-parallel-rank": str(rank)} if ranks > 1 else {})
            for index, client in enumerate(self.clients)
            for ranks in [self._latest.of_front_end(index).num_ranks]
            for rank in range(ranks)
        ]

    def agreed_metrics(self) -> Metrics | None:
        """The last of several scrapes, or None if they cannot all have been of the same servers."""
        for _ in range(SCRAPES_TO_AGREE):
            if not self._advance():
                return None
        return self._latest

    def distrust(self) -> None:
        self.has_metrics, self._latest = False, Metrics()

    def metrics(self, is_current: Callable[[Metrics], bool] = lambda now: True) -> Metrics:
        """Once they are settled, or it is too late for that."""
        deadline = time.monotonic() + METRICS_LAG_SECONDS
        while self.has_metrics:
            if not (self._advance() and self._latest):
                raise ServerError(
                    f"{self.first.url}/metrics no longer counts as one vLLM does: the server was "
                    "restarted, or a router hands the scrapes to several"
                )
            if is_current(self._latest) or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return self._latest

    async def read_metrics(self, session: aiohttp.ClientSession) -> list[bytes]:
        async def read(client: Client) -> bytes:
            try:
                return await client.read(session, "/metrics")
            except StatusError:
                return b""

        return await asyncio.gather(*map(read, self.clients))

    def _advance(self) -> bool:
        """Scrapes, and says whether no counter has gone back, as one server's never does."""
        earlier, self._latest = self._latest, self._scrape()
        return self._latest.follows(earlier)

    def _scrape(self) -> Metrics:
        return Metrics(*self.first.run(self.read_metrics))
