"""A running server as a `Backend`."""

import asyncio
import itertools
import json
import re
import resource
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from kvfill.errors import KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.backend import (
    NEVER_TOGETHER,
    BatchRefused,
    BatchShape,
    EngineInfo,
    Run,
    TokenEvents,
)
from kvfill.measure.engines.server.client import Client, ServerError, StatusError
from kvfill.measure.engines.server.metrics import Metrics
from kvfill.measure.engines.server.observed import Evidence
from kvfill.measure.engines.server.ranks import RankLimits, lengths_by_rank, spread
from kvfill.measure.engines.server.streams import PATH, Request, Streams
from kvfill.measure.stats.search import largest_passing
from kvfill.measure.stats.timer import WARM_UP_STEPS
from kvfill.measure.workload.requests import random_prompts

# Each takes a descriptor and a port.
MAX_STREAMS, SPARE_DESCRIPTORS = 1 << 14, 64
UNKNOWN_LENGTH = 1 << 24
SMALLEST_VOCABULARY = 64
PROBE_REQUESTS, PROBE_TOKENS = 8, 8
FIRST_HEAD_START = 8
SMALL_TOKEN_BUDGET = 2048  # vLLM's least default for the tokens that one step prefills
# A server that admits no more requests in this long, and did not the time before, is at its limit.
PATIENCE_SECONDS = 2.0
# Metrics follow the tokens, and aborts follow a hang-up, within this.
SETTLE_SECONDS = 3.0
ADMISSION_LIMIT = "what the server runs at once, by --max-num-seqs or its KV cache"


class ModelCard(NamedTuple):
    name: str  # as requests give it
    root: str  # what was loaded
    max_model_len: int | None


class Server:
    """It starts with a few short requests, which show what the server is and does."""

    def __init__(
        self, client: Client, model: str | None, warnings: WarningCollector, seed: int = 0
    ) -> None:
        self._client, self._collector = client, warnings
        self._salts = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())
        self._head_starts: dict[tuple[int, int], int] = {}
        self._max_streams = _allow_many_descriptors()
        self.card = _model_card(client, model)
        self.metrics = self._scrape()
        self.probe, self.fingerprint, vocab_size = self._run_probe()
        max_model_len = self.card.max_model_len or UNKNOWN_LENGTH
        self.info = EngineInfo(
            max_model_len=max_model_len,
            max_model_len_source="the server's --max-model-len",
            vocab_size=vocab_size,
            seed=seed,
            max_num_batched_tokens=UNKNOWN_LENGTH,  # `run` finds the head start by trial.
            num_speculative_tokens=len(
                self.metrics.by("position", "spec_decode_num_accepted_tokens_per_pos")
            ),
            num_ranks=self.metrics.num_ranks,
            head_start_tokens=max_model_len // 64,
        )
        self.limits = RankLimits.of(self.metrics, max_model_len)
        self.workers_per_rank = self.parallel_size("tp") * self.parallel_size("pp")

    def parallel_size(self, kind: str) -> int:
        """vLLM's fingerprint reads as `vllm-0.35.0-tp4-dp2-ep-1a2b3c4d`, and leaves out ones."""
        found = re.search(rf"-{kind}([1-9][0-9]*)-", self.fingerprint)
        return int(found[1]) if found else 1

    @property
    def kv_cache_tokens(self) -> int | None:
        """Of one rank."""
        tokens = self.metrics.cache_config.get("kv_cache_size_tokens", "")
        return int(tokens) if tokens.isdecimal() else None

    def exceeded_limit(self, shape: BatchShape) -> str | None:
        if sum(shape.prompt_lengths.values()) > self._max_streams:
            return f"the {self._max_streams} streams that this client can open"
        return self._rank_limit(list(Counter(shape.prompt_lengths).elements()), shape.output_len)

    def warnings(self) -> list[str]:
        return list(self._collector.messages)

    def run(self, prompts: Sequence[list[int]], output_len: int) -> Run:
        """Requests arrive in turns, so outputs are as much longer as it takes to overlap."""
        lengths = list(map(len, prompts))
        key, batch = (len(lengths), sum(lengths)), len(lengths)
        most = max(output_len, self._longest_output(lengths))
        enough = max(1, (output_len - WARM_UP_STEPS - 2) * 3 // 4)
        max_tokens = output_len + self._head_starts.get(key, self._first_head_start(lengths))
        texts = [json.dumps(prompt, separators=(",", ":")) for prompt in prompts]
        started_before = tokens_before = 0
        while True:
            max_tokens = min(max_tokens, most)
            streams, evidence = self._send(texts, lengths, max_tokens)
            if evidence is None:
                started = streams.num_started
                has_waited = streams.seconds > PATIENCE_SECONDS or max_tokens == most
                if has_waited and started <= started_before and max_tokens >= 2 * tokens_before:
                    raise BatchRefused(ADMISSION_LIMIT, started)
                if max_tokens == most:
                    return _never_together(batch, started)
                started_before, tokens_before = started, max_tokens
                max_tokens *= 4
                continue
            timed = evidence.window.num_tokens if evidence.window else 0
            if timed >= enough or evidence.preemptions or max_tokens == most:
                self._head_starts[key] = max(0, max_tokens - timed - WARM_UP_STEPS - 2) * 3 // 2
                workers = self.workers_per_rank * min(batch, self.info.num_ranks)
                return evidence.to_run(workers, output_len)
            started_before = 0
            max_tokens += max_tokens - timed

    def strategy(self) -> str | None:
        """Its name in a receipt. vLLM 0.32 gives one only to a request that is not streamed."""
        receipts = self.probe.receipts
        if not receipts:
            body = self._greedy(1) | {"prompt": [SMALLEST_VOCABULARY - 1] * 2}
            with suppress(ServerError, LookupError, TypeError):
                data = self._client.run(lambda session: self._client.read(session, PATH, body))
                receipts = [{**self._client.parse(data, PATH)["kv_transfer_params"]["kvfill"]}]
        return self._client.quote(receipts[0].get("strategy")) if receipts else None

    def tokenize(self, requests: Sequence[Mapping[str, Any]]) -> list[list[int]]:
        """Each is a body for /tokenize, less the model."""

        async def ask(session: aiohttp.ClientSession) -> list[bytes]:
            bodies = [{**request, "model": self.card.name} for request in requests]
            return await asyncio.gather(
                *(self._client.read(session, "/tokenize", b) for b in bodies)
            )

        answers = self._client.run(ask)
        try:
            return [list(self._client.parse(data, "/tokenize")["tokens"]) for data in answers]
        except (LookupError, TypeError):
            raise self._client.unexpected("/tokenize", answers[0]) from None

    def _first_head_start(self, lengths: Sequence[int]) -> int:
        if len(lengths) == 1:
            return 0
        prefilled = sum(lengths) // self.info.num_ranks if self.probe.prefilled_tokens else 0
        return FIRST_HEAD_START + prefilled // SMALL_TOKEN_BUDGET

    def _rank_limit(self, lengths: Sequence[int], output_len: int) -> str | None:
        by_rank = lengths_by_rank(lengths, self.info.num_ranks)
        return next(
            filter(None, (self.limits.exceeded(each, output_len) for each in by_rank)), None
        )

    def _longest_output(self, lengths: Sequence[int]) -> int:
        room = min(self.info.max_model_len - max(lengths), 1 << 16)
        return largest_passing(lambda tokens: not self._rank_limit(lengths, tokens), room)

    def _run_probe(self) -> tuple[Evidence, str, int]:
        lengths = [2 * PROBE_TOKENS] * max(PROBE_REQUESTS, self.metrics.num_ranks)
        texts = list(map(json.dumps, random_prompts(SMALLEST_VOCABULARY, lengths, (0,))))
        # No endpoint tells the vocabulary's size, but every generated token lies within it.
        before = self.metrics
        streams, evidence = self._send(texts, lengths, PROBE_TOKENS, is_probe=True)
        assert evidence is not None
        counted = self._scrape().since(before).total("generation_tokens")
        if not before or counted < evidence.num_tokens:
            what = "counts only some of its requests" if before else "is not vLLM's, or is off"
            self._collector.add(
                f"The server's /metrics {what}, as behind a router. So foreign traffic, an "
                "imbalance, speculation, the cache's use and the fill's time go unseen."
            )
            self.metrics = Metrics()
        answers = streams.answers.values()
        highest = max(token for each in answers for token in (*each.token_ids, SMALLEST_VOCABULARY))
        fingerprint = self._client.quote(streams.answers[0].fingerprint or "none")
        return evidence, fingerprint, 1 << (highest.bit_length() - 1)

    def _send(
        self,
        prompts: Sequence[str],
        lengths: Sequence[int],
        max_tokens: int,
        is_probe: bool = False,
    ) -> tuple[Streams, Evidence | None]:
        """There is no evidence if it hung up, since the requests were not all running at once."""
        shared = self._greedy(max_tokens) | {
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "return_token_ids": is_probe,  # They would cost a run the echo of every prompt.
        }
        num_ranks = self.metrics.num_ranks
        requests = []
        for prompt, rank in zip(prompts, spread(lengths, num_ranks), strict=True):
            # With a salt of its own, no request reads another's blocks from the prefix cache.
            opening = json.dumps(shared | {"cache_salt": next(self._salts)})[:-1]
            headers = {"X-data-parallel-rank": str(rank)} if num_ranks > 1 else {}
            requests.append(Request(f'{opening}, "prompt": {prompt}}}'.encode(), headers))

        before = self._metrics_once(lambda now: True)
        streams = Streams(self._client, requests, max_tokens, together=not is_probe)
        streams.run(scrape=bool(before) and not is_probe)
        if len(streams.answers) < len(requests):
            time.sleep(0.2)  # for the requests that were still on their way
            self._metrics_once(lambda now: now.num_requests <= before.num_requests)
            return streams, None
        expected = before.total("generation_tokens") + len(requests) * max_tokens
        after = self._metrics_once(
            lambda now: (
                now.total("generation_tokens") >= expected
                and now.num_requests <= before.num_requests
            )
        )
        return streams, Evidence(streams, lengths, before, after)

    def _greedy(self, max_tokens: int) -> dict[str, object]:
        return {
            "model": self.card.name,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }

    def _metrics_once(self, is_settled: Callable[[Metrics], bool]) -> Metrics:
        if not self.metrics:
            return self.metrics
        deadline = time.monotonic() + SETTLE_SECONDS
        while not is_settled(metrics := self._scrape()) and time.monotonic() < deadline:
            time.sleep(0.05)
        if not metrics:
            raise ServerError(f"{self._client.url}/metrics no longer answers as vLLM does")
        return metrics

    def _scrape(self) -> Metrics:
        try:
            return Metrics(self._client.run(lambda session: self._client.read(session, "/metrics")))
        except StatusError:
            return Metrics()


def _model_card(client: Client, model: str | None) -> ModelCard:
    listed = client.get_json("/v1/models")
    try:
        cards = [
            ModelCard(each["id"], each.get("root") or each["id"], each.get("max_model_len"))
            for each in listed["data"]
        ]
        bases = [
            card for card, each in zip(cards, listed["data"], strict=True) if not each.get("parent")
        ]
        max_model_len = int(bases[0].max_model_len or 0) or None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise client.unexpected("/v1/models", listed) from None
    wanted = [card for card in cards if model in (card.name, card.root)] if model else bases
    if len({card.root for card in wanted}) != 1:
        names = client.quote(", ".join(str(card.name) for card in cards))
        problem = f"has no model {model!r}" if model else "has several models: name one as MODEL"
        raise KVFillError(f"the server at {client.url} {problem}; it serves {names}")
    name, root, own_length = wanted[0]
    return ModelCard(name, client.quote(root), own_length or max_model_len)  # A LoRA has none.


def _allow_many_descriptors() -> int:
    """Returns how many streams can be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, MAX_STREAMS + SPARE_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_STREAMS, soft - SPARE_DESCRIPTORS)


def _never_together(batch: int, started: int) -> Run:
    none = np.empty(0, np.int64)
    why = (
        f"the server had begun {started} requests when the first ended, and there is no room for "
        "longer outputs"
    )
    events = TokenEvents(none, np.empty(0), none)
    return Run([[] for _ in range(batch)], events, doubts={NEVER_TOGETHER: why})
