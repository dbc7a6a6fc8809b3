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
COUNTERS = (
    "generation_tokens_total",
    "inter_token_latency_seconds_count",
    "inter_token_latency_seconds_sum",
)
CHUNK = (
    '{"id":"cmpl-0123456789abcdef","object":"text_completion","created":1700000000,'
    '"model":"scripted","choices":[{"index":0,"text":" word","logprobs":null,'
    '"finish_reason":null,"stop_reason":null,"prompt_token_ids":null,"token_ids":null}],'
    '"usage":%s}'
)
USAGE = '{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d}'


@dataclass(eq=False)
class Stream:
    body: dict
    transport: asyncio.Transport
    ended: asyncio.Future
    ready_at: float
    tokens: int = 0
    stepped_at: float = 0.0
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
    counts: bool = False  # Its metrics are then true ones, with `cache_blocks` of 16 tokens.
    cache_blocks: int = 10_000
    max_num_seqs: int = 10_000
    prefill_ms_a_token: float = 0.0
    max_model_len: int = 4096
    fingerprint: str | None = None
    keeps_bodies: bool = True
    # Each is called with a request's body or its `Stream`, and may answer in the server's place.
    on_request: object = None
    on_token: object = None

    def __post_init__(self):
        self.url, self.bodies = None, []
        self.steps = []  # when each began, and with how many requests
        self._waiting, self._running = [], []
        self._counters = dict.fromkeys(COUNTERS, 0)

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
        return web.json_response(
            {"data": [{"id": "scripted", "max_model_len": self.max_model_len}]}
        )

    async def _metrics(self, request):
        text = self._true_metrics() if self.counts else self.metrics
        return web.Response(text=text, status=404 if text is None else 200)

    def _true_metrics(self):
        values = self._counters | {"num_requests_running": len(self._running)}
        lines = [f'vllm:{name}{{engine="0"}} {value}' for name, value in values.items()]
        blocks = self.cache_blocks
        cache = f'num_gpu_blocks="{blocks}",block_size="16",kv_cache_size_tokens="{16 * blocks}"'
        return "\n".join([*lines, f'vllm:cache_config_info{{engine="0",{cache}}} 1', ""])

    async def _complete(self, request):
        body = await request.json()
        if self.keeps_bodies:
            self.bodies.append(body)
        else:
            body["prompt"] = range(len(body["prompt"]))
        if self.on_request and (answer := self.on_request(body)) is not None:
            return answer
        if not body.get("stream"):
            return web.json_response({"kv_transfer_params": {"kvfill": self.receipt}})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        ready_at = time.perf_counter() + len(body["prompt"]) * self.prefill_ms_a_token / 1000
        ended = asyncio.get_running_loop().create_future()
        stream = Stream(body, request.transport, ended, ready_at)
        self._waiting.append(stream)
        await stream.ended
        return response

    def _step(self):
        ready = [stream for stream in self._waiting if stream.ready_at <= time.perf_counter()]
        for stream in ready[: self.max_num_seqs - len(self._running)][: self.admits_per_step]:
            self._waiting.remove(stream)
            self._running.append(stream)
        self.steps.append((time.perf_counter(), len(self._running)))
        for stream in self._running:
            if not stream.transport.is_closing():
                self._advance(stream)
            elif not stream.ended.done():
                stream.ended.set_result(None)
        self._running = [stream for stream in self._running if not stream.ended.done()]

    def _count(self, stream):
        now = time.perf_counter()
        self._counters["generation_tokens_total"] += 1
        if stream.tokens > 1:
            self._counters["inter_token_latency_seconds_count"] += 1
            self._counters["inter_token_latency_seconds_sum"] += now - stream.stepped_at
        stream.stepped_at = now

    def _advance(self, stream):
        if self.on_token and self.on_token(stream):
            return
        stream.tokens += 1
        prompt_len = len(stream.body["prompt"])
        self._count(stream)
        usage = USAGE % (prompt_len, prompt_len + stream.tokens, stream.tokens)
        chunk = CHUNK % (
            usage if stream.body["stream_options"]["continuous_usage_stats"] else "null"
        )
        if stream.tokens == stream.body["max_tokens"]:
            receipt = self.receipt if self.streams_receipts else None
            last = json.loads(chunk) | {"kv_transfer_params": {"kvfill": receipt}}
            last["choices"][0]["finish_reason"] = "length"
            last["system_fingerprint"] = self.fingerprint
            usage = json.dumps({"choices": [], "usage": json.loads(usage)})
            stream.write([*stream.held, json.dumps(last), usage, "[DONE]"])
            stream.ended.set_result(None)
        elif (stream.tokens - 1) % self.tokens_per_chunk == 0:
            stream.held.append(chunk)
            if len(stream.held) >= self.chunks_per_write:
                stream.write(stream.held)
                stream.held.clear()


@dataclass
class Balancer(ScriptedServer):
    """It hands every request, /metrics too, to whichever of its `servers` `choose` picks."""

    servers: list = field(default_factory=list)
    choose: object = None

    async def _metrics(self, request):
        return await self.choose(self.servers)._metrics(request)

    async def _complete(self, request):
        return await self.choose(self.servers)._complete(request)

    def _step(self):
        for server in self.servers:
            server._step()


@contextmanager
def in_a_thread(kind=ScriptedServer, **settings):
    server, started = kind(**settings), threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(server.serve(lambda url: started.set())))
    thread.start()
    started.wait()
    try:
        yield server
    finally:
        server.is_stopping = True
        thread.join()
