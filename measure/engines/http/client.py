"""Requests to one server, and errors that name their cause and never the API key."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from kvfill.errors import KVFillError

Value = TypeVar("Value")
MAX_QUOTED = 400
COMPLETIONS = "/v1/completions"
PIECE_BYTES = 1 << 15


class ServerError(KVFillError):
    """The server failed, went away or fell silent."""


class StatusError(ServerError):
    """The server answered, with something other than 200."""


def base_url(given: str) -> str:
    """People also give the API's root, or the endpoint."""
    given = given.strip()
    try:
        parts = urlsplit(given if "://" in given else f"http://{given}")
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    # Neither message quotes it, since it may hold a secret.
    if not is_http:
        raise KVFillError("--url must be an address such as http://HOST:8000")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise KVFillError("--url cannot hold a password or a query; give a key with --api-key")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}"


async def _in_pieces(parts: Sequence[bytes]) -> AsyncIterator[bytes]:
    """asyncio copies whatever the socket has not yet taken, so it gets a little at a time."""
    pending = b""
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            if len(pending := pending + part[start : start + PIECE_BYTES]) >= PIECE_BYTES:
                yield pending
                pending = b""
    yield pending


class Client:
    def __init__(self, url: str, api_key: str | None, stall_seconds: float) -> None:
        self.url, self.stall_seconds = base_url(url), stall_seconds
        self._key = (api_key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise KVFillError("the API key holds a character that a header cannot carry")

    def run(self, task: Callable[[aiohttp.ClientSession], Awaitable[Value]]) -> Value:
        async def in_a_session() -> Value:
            async with aiohttp.ClientSession(
                # A server may close an idle connection just as it is used again.
                connector=aiohttp.TCPConnector(limit=0, force_close=True),
                timeout=aiohttp.ClientTimeout(),  # Its timer would be set anew for every chunk.
                headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                skip_auto_headers=["Accept-Encoding"],  # A proxy that compresses also buffers.
            ) as session:
                return await task(session)

        return asyncio.run(in_a_session())

    @asynccontextmanager
    async def open(
        self,
        session: aiohttp.ClientSession,
        path: str,
        body: Sequence[bytes] = (),
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        size = {"Content-Length": str(sum(map(len, body)))} if body else {}
        try:
            async with session.request(
                "POST" if body else "GET",
                self.url + path,
                data=_in_pieces(body) if body else None,
                headers={"Content-Type": "application/json", **size, **(headers or {})},
                allow_redirects=False,  # Nothing is sent to an address that was not given.
            ) as response:
                if response.status != 200:
                    raise await self._refusal(path, response)
                yield response
        except aiohttp.ClientConnectorError as error:
            raise ServerError(f"cannot reach {self.url}: {self.quote(error)}") from None
        except (aiohttp.ClientError, ConnectionError) as error:
            raise ServerError(
                f"the connection to {self.url} broke, so the server may have died: "
                f"{self.quote(error)}"
            ) from None

    async def read(
        self,
        session: aiohttp.ClientSession,
        path: str,
        content: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        body = [] if content is None else [json.dumps(content).encode()]
        try:
            async with (
                asyncio.timeout(self.stall_seconds),
                self.open(session, path, body, headers) as reply,
            ):
                return await reply.read()
        except TimeoutError:
            raise self.stalled(f"no answer to {path}") from None

    def get_json(self, path: str) -> Any:
        return self.parse(self.run(lambda session: self.read(session, path)), path)

    def parse(self, data: bytes, path: str) -> Any:
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise self.unexpected(path, data) from None

    def unexpected(self, path: str, content: object) -> ServerError:
        return ServerError(f"{self.url}{path} does not answer as vLLM does: {self.quote(content)}")

    def stalled(self, what: str) -> ServerError:
        return ServerError(
            f"the server at {self.url} has stalled: {what} for {self.stall_seconds:g} s "
            "(--stall-timeout waits longer)"
        )

    def quote(self, words: object) -> str:
        """Anything of the server's goes through here before it is shown or saved."""
        text = words.decode(errors="replace") if isinstance(words, bytes) else str(words)
        for spelling in (self._key, json.dumps(self._key)[1:-1]) if self._key else ():
            text = text.replace(spelling, "REDACTED")
        return text[:MAX_QUOTED] or type(words).__name__

    async def _refusal(self, path: str, response: aiohttp.ClientResponse) -> StatusError:
        status = f"{self.url}{path} answered {response.status}"
        if response.status in (401, 403):
            advice = "it refuses the API key" if self._key else "it needs --api-key"
            return StatusError(f"{status}: {advice}")
        if location := response.headers.get("Location"):
            return StatusError(f"{status}: it points to {self.quote(location)}")
        data = await response.read()
        try:
            return StatusError(f"{status}: {self.quote(json.loads(data)['error']['message'])}")
        except (ValueError, LookupError, TypeError, RecursionError):
            return StatusError(f"{status}: {self.quote(data or response.reason)}")
