"""Replicas whose capacity can be worked out by hand: one behind HTTP, and one on a virtual clock.

A step takes `step_ms`, and `ms_per_request` for each request in it. As in vLLM, a request waits
for a slot and for its blocks, and a full cache preempts the one that began last.
"""

import heapq
import json
import math
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web

from kvfill.measure import SizeConfig
from kvfill.measure.backend import CacheReading, EngineInfo, Replay, Run, Scheduled, Timeline
from kvfill.measure.deployments.opened import Opened
from kvfill.measure.fills.fill import Fill
from kvfill.measure.progress import ignore
from kvfill.measure.results.models import Provenance
from kvfill.measure.sizing import job
from tests.support.scripted_server import ScriptedServer

BUSY = "The engine is currently busy and cannot accept new requests."
UNTOLD = dict.fromkeys(("dtype", "hardware", "kvfill", "vllm", "torch", "python", "date"), "-")


def write_trace(path, requests):
    """Each is its arrival in seconds, its input and its output; or a whole record."""
    names = "time_s", "input_length", "output_length"
    records = (r if isinstance(r, dict) else dict(zip(names, r, strict=True)) for r in requests)
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def steady(rate, seconds, input_len, output_len, start=0):
    return [(start + n / rate, input_len, output_len) for n in range(round(rate * seconds))]


@dataclass
class ScriptedPool(ScriptedServer):
    counts: bool = True
    keeps_bodies: bool = False
    ms_per_request: float = 0.0
    max_num_queued_reqs: float = math.inf
    refusals: int = 0

    def __post_init__(self):
        super().__post_init__()
        self._fixed_ms, self._counters["num_preemptions_total"] = self.step_ms, 0

    def _blocks(self, streams):
        return sum(math.ceil((len(each.body["prompt"]) + each.tokens) / 16) for each in streams)

    async def _complete(self, request):
        """vLLM refuses before it answers, or in the stream if others got in meanwhile."""
        await request.read()
        if len(self._running) + len(self._waiting) < self.max_num_queued_reqs:
            return await super()._complete(request)
        error = {"message": BUSY, "type": "Service Unavailable", "param": None, "code": 503}
        self.refusals += 1
        if self.refusals % 2:
            return web.json_response({"error": error}, status=503)
        text = f"data: {json.dumps({'error': error})}\n\ndata: [DONE]\n\n"
        return web.Response(text=text, content_type="text/event-stream")

    def _step(self):
        for stream in [each for each in self._waiting if each.transport.is_closing()]:
            self._waiting.remove(stream)
            stream.ended.set_result(None)
        while self._blocks(self._running) > self.cache_blocks:
            self._waiting.insert(0, self._running.pop())
            self._counters["num_preemptions_total"] += 1
        self.admits_per_step = 0
        while self.admits_per_step < len(self._waiting) and self.cache_blocks >= self._blocks(
            self._running + self._waiting[: self.admits_per_step + 1]
        ):
            self.admits_per_step += 1
        super()._step()
        self.step_ms = self._fixed_ms + self.ms_per_request * len(self._running)

    def _true_metrics(self):
        usage = self._blocks(self._running) / self.cache_blocks
        gauges = {"kv_cache_usage_perc": usage, "num_requests_waiting": len(self._waiting)}
        lines = (f'vllm:{name}{{engine="0"}} {value}\n' for name, value in gauges.items())
        return super()._true_metrics() + "".join(lines)


@dataclass
class VirtualPool:
    """A `TrafficBackend`, and the deployment that opens it. It tells none of its limits."""

    step_ms: float = 10.0
    ms_per_request: float = 0.0
    ms_per_1k_tokens: float = 0.0
    max_num_seqs: float = math.inf
    cache_tokens: float = 1e9
    max_model_len: int = 1 << 16
    devices: int = 2
    slowdown: object = lambda trial, batch: 1  # of a step. Calibration is trial 0.
    tokens_a_step: object = None  # by the batch, with speculation
    client_is_slow: object = lambda trial: False
    schedules: list = field(default_factory=list)
    fill: Fill = field(default_factory=lambda: Fill("random", "random", {"name": "random"}))
    num_front_ends, caches_prefixes, prefill_rules = 1, False, None

    def size(self, monkeypatch, prompts, on_progress=ignore, **settings):
        monkeypatch.setattr(job, "deployment_of", lambda *_, **__: self)
        return job.run_size(SizeConfig(prompts=prompts, **settings), on_progress)

    def tokenize(self, entries):
        return (list(entry.text.encode()) for entry in entries)

    def open(self, largest_batch):
        self.info = EngineInfo(
            self.max_model_len, "", 1000, 0, 1 << 20, 2 * bool(self.tokens_a_step)
        )
        return self

    def __enter__(self):
        provenance = Provenance(model="pool", devices=self.devices, **UNTOLD)
        return Opened(self, self.fill, provenance)

    def __exit__(self, *exception):
        pass

    def exceeded_limit(self, shape):
        return None

    def caveats(self):
        return []

    def run(self, prompts, output_len):
        batch = [Scheduled(each, output_len, 0, None, 0) for each in prompts]
        played = self.replayed(batch, math.inf, 0, 1e-6)
        usage = played.readings[0].fullest
        run = Run([[]] * len(batch), played.timeline, cache_usage=usage)
        run.preemptions = played.preemptions
        return run

    def play(self, schedule, lead, until, read_at, cached=(), grace=0):
        self.schedules.append(list(schedule))
        return self.replayed(self.schedules[-1], until, len(self.schedules), read_at)

    def replayed(self, requests, until, trial, read_at):
        contexts, left = [len(r.prompt) for r in requests], [r.output_len for r in requests]
        due = sorted((r.at, index) for index, r in enumerate(requests) if r.after is None)
        followers = {r.after: index for index, r in enumerate(requests)}
        sent, waiting, running = np.full(len(requests), np.inf), deque(), []
        now, held, preemptions, rows, readings = 0.0, 0, 0, [], []
        while now < until and (due or waiting or running):
            if not (waiting or running):
                now = max(now, due[0][0])
            while due and due[0][0] <= now:
                at, index = heapq.heappop(due)
                sent[index] = at
                waiting.append(index)
            while held > self.cache_tokens:
                waiting.appendleft(running.pop())
                held, preemptions = held - contexts[waiting[0]], preemptions + 1
            while waiting and len(running) < self.max_num_seqs:
                if held + contexts[waiting[0]] > self.cache_tokens:
                    break
                running.append(waiting.popleft())
                held += contexts[running[-1]]
            ms = self.step_ms + self.ms_per_request * len(running)
            ms += self.ms_per_1k_tokens * held / 1000
            took = ms * self.slowdown(trial, len(running)) / 1000
            if now + took >= read_at and not readings:
                readings.append(CacheReading(now + took, held / self.cache_tokens))
            now, most = now + took, self.tokens_a_step(len(running)) if self.tokens_a_step else 1
            for index in running:
                gained = min(most, left[index])
                rows.append((index, now, gained))
                contexts[index], left[index] = contexts[index] + gained, left[index] - gained
                held += gained
                if not left[index]:
                    held -= contexts[index]
                    if index in followers:
                        at = now + requests[followers[index]].at
                        heapq.heappush(due, (at, followers[index]))
            running = [index for index in running if left[index]]
        request, time, tokens = np.array(rows).T
        timeline = Timeline(request.astype(int), time, tokens.astype(int), np.ones(len(time)))
        replay = Replay(timeline, sent, sent, np.array(left) == 0, min(now, until))
        replay.speculates, replay.preemptions = bool(self.tokens_a_step), preemptions
        replay.readings, replay.client_was_slow = readings, self.client_is_slow(trial)
        return replay


@pytest.fixture
def size(monkeypatch, tmp_path):
    def size(pool, trace, max_tpot_ms=20, window=5, **settings):
        path = trace if isinstance(trace, Path) else write_trace(tmp_path / "t.jsonl", trace)
        return pool.size(monkeypatch, path, max_tpot_ms=max_tpot_ms, window=window, **settings)

    return size
