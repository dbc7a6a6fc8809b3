"""A server on loopback that streams as vLLM does, with steps of a known length.

It is for checking the client's timer, and for faults that vLLM does not commit on demand.
"""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

RECEIPT = {"strategy": "random", "fidelity": "synthetic", "tokens_computed": 0, "refills": 0}
CHUNK = (
    '{"id":"cmpl-0123456789abcdef","object":"text_completion","created":1700000000,'
    '"model":"scripted","choices":[{"index":0,"text":" word","logprobs":null,'
    '"finish_reason":null,"stop_reason":null,"prompt_token_ids":null,"token_ids":null}],'
    '"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d}}'
)


@dataclass
class Stream:
    body: dict
    transport: asyncio.Transport
    ended: asyncio.Future
    tokens: int = 0
    held: list = field(default_factory=list)

    def write(self, texts):
        data = "".join(f"data: {text}\n\n" for text in texts).encode()
        self.transport.write(b"%x\r\n%s\r\n" % (len(data), data))


@dataclass
class ScriptedServer:
    """Any field may be changed while it runs."""

    step_ms: float = 2.0
    tokens_per_chunk: int = 1
    chunks_per_write: int = 1  # as a proxy that buffers
    admits_per_step: int | None = None
    api_key: str | None = None
    receipt: dict | None = field(default_factory=lambda: RECEIPT)
    streams_receipts: bool = True
    metrics: str | None = None
    # Each is called with a request's body or its `Stream`, and may answer in the server's place.
    on_request: object = None
    on_token: object = None

    def __post_init__(self):
        self.url, self.bodies = None, []
        self.steps = []  # when each began, and with how many requests
        self._waiting, self._running = [], []

    async def serve(self, on_started):
        app = web.Application(client_max_size=1 << 28, middlewares=[self._check_key])
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        self.is_stopping = False
        on_started(self.url)
        due = time.perf_counter()
        while not self.is_stopping:
            # A late step does not move the later ones, unless it is a whole step late.
            due = max(due + self.step_ms / 1000, time.perf_counter())
            await asyncio.sleep(due - time.perf_counter() - 0.001)  # It wakes up to 1 ms late.
            time.sleep(max(0, due - time.perf_counter()))
            self._step()
        await runner.cleanup()

    @web.middleware
    async def _check_key(self, request, handler):
        given = request.headers.get("Authorization")
        if self.api_key and given != f"Bearer {self.api_key}":
            return web.json_response({"error": f"Unauthorized: {given}"}, status=401)
        return await handler(request)

    async def _models(self, request):
        return web.json_response({"data": [{"id": "scripted", "max_model_len": 4096}]})

    async def _metrics(self, request):
        return web.Response(text=self.metrics, status=404 if self.metrics is None else 200)

    async def _complete(self, request):
        self.bodies.append(body := await request.json())
        if self.on_request and (answer := self.on_request(body)) is not None:
            return answer
        if not body.get("stream"):
            return web.json_response({"kv_transfer_params": {"kvfill": self.receipt}})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        stream = Stream(body, request.transport, asyncio.get_running_loop().create_future())
        self._waiting.append(stream)
        await stream.ended
        return response

    def _step(self):
        for _ in range(min(self.admits_per_step or len(self._waiting), len(self._waiting))):
            self._running.append(self._waiting.pop(0))
        self.steps.append((time.perf_counter(), len(self._running)))
        for stream in self._running:
            if not stream.transport.is_closing():
                self._advance(stream)
            elif not stream.ended.done():
                stream.ended.set_result(None)
        self._running = [stream for stream in self._running if not stream.ended.done()]

    def _advance(self, stream):
        if self.on_token and self.on_token(stream):
            return
        stream.tokens += 1
        prompt_len = len(stream.body["prompt"])
        chunk = CHUNK % (prompt_len, prompt_len + stream.tokens, stream.tokens)
        if stream.tokens == stream.body["max_tokens"]:
            receipt = self.receipt if self.streams_receipts else None
            last = json.loads(chunk) | {"kv_transfer_params": {"kvfill": receipt}}
            last["choices"][0]["finish_reason"] = "length"
            usage = json.dumps({"choices": [], "usage": last["usage"]})
            stream.write([*stream.held, json.dumps(last), usage, "[DONE]"])
            stream.ended.set_result(None)
        elif (stream.tokens - 1) % self.tokens_per_chunk == 0:
            stream.held.append(chunk)
            if len(stream.held) >= self.chunks_per_write:
                stream.write(stream.held)
                stream.held.clear()


@contextmanager
def in_a_thread(**settings):
    server, started = ScriptedServer(**settings), threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(server.serve(lambda url: started.set())))
    thread.start()
    started.wait()
    try:
        yield server
    finally:
        server.is_stopping = True
        thread.join()
