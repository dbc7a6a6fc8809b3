"""A running server as a `TrafficBackend`."""

import asyncio
import re
import resource
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import aiohttp

from kvfill.errors import KVFillError
from kvfill.measure.backend import (
    MAX_PROMPT_TOKENS,
    MAX_STREAMS,
    BatchRefused,
    BatchShape,
    EngineInfo,
    NeverTogether,
    PrefillRules,
    Replay,
    Run,
    Scheduled,
    largest_passing,
    tail_params,
)
from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.caveats import Announcer
from kvfill.measure.engines.http.answers import UncountedTokens, read_answers
from kvfill.measure.engines.http.batch import ObservedBatch, together
from kvfill.measure.engines.http.caveats import ServerKind
from kvfill.measure.engines.http.client import Client
from kvfill.measure.engines.http.front_ends import FrontEnds, Route
from kvfill.measure.engines.http.load import LoadGenerator, Request, Stagger, to_the_end
from kvfill.measure.engines.http.probe import probe
from kvfill.measure.engines.http.ranks import RankLimits, lengths_by_rank
from kvfill.measure.engines.http.replay import replayed
from kvfill.measure.engines.http.requests import Bodies, prompt_text
from kvfill.measure.engines.http.served_model import model_card
from kvfill.measure.results.timer import WARM_UP_STEPS

SPARE_DESCRIPTORS = 64
UNKNOWN_LENGTH = 1 << 24
FIRST_HEAD_START = 8
SMALL_TOKEN_BUDGET = 2048  # vLLM's least default for the tokens that one step prefills
# A shorter wait for the next request to begin may be a hiccup, and shows no limit.
PATIENCE_SECONDS = 2.0
QUEUE_LIMIT = "what the server takes at once, by --max-num-queued-reqs or -tokens"
ADMISSION_LIMIT = "what the server runs at once, by --max-num-seqs or its KV cache"


class Server:
    """One deployment, with a client for each of its front ends."""

    def __init__(
        self,
        clients: Sequence[Client],
        model: str | None,
        announcer: Announcer,
        sampling: Mapping[str, float],
        seed: int = 0,
    ) -> None:
        self._announcer = announcer
        self.uncached_prompt_tokens: int | None = None
        self._head_starts: dict[tuple[int, int], int] = {}
        self.max_streams = _allow_many_descriptors()
        self.card, *others = (model_card(client, model) for client in clients)
        if any(other != self.card for other in others):
            raise KVFillError("the servers at the given URLs differ in their model or its length")
        self.front_ends, self.bodies = FrontEnds(clients), Bodies(self.card.name, sampling)
        self.probe = probe(self.front_ends, self.bodies)
        self.metrics = self.probe.metrics
        max_model_len = self.card.max_model_len or UNKNOWN_LENGTH
        self.info = EngineInfo(
            max_model_len=max_model_len,
            max_model_len_source="the server's --max-model-len",
            vocab_size=self.probe.vocab_size,
            seed=seed,
            max_num_batched_tokens=UNKNOWN_LENGTH,  # `run` finds the head start by trial.
            num_speculative_tokens=self.metrics.num_speculative_tokens,
            num_ranks=len(self.front_ends.routes),
            head_start_tokens=max(1, max_model_len // 64),
        )
        self.limits = RankLimits.of(self.metrics.of_front_end(0), max_model_len)
        self.workers_per_rank = self.parallel_size("tp") * self.parallel_size("pp")
        # From this batch on, chunks have held several tokens, so each must say how many.
        self._counted_from = 1 if self.info.num_speculative_tokens else MAX_STREAMS + 1

    def parallel_size(self, kind: str) -> int:
        """vLLM's fingerprint reads as `vllm-0.35.0-tp4-dp2-ep-1a2b3c4d`, and leaves out ones."""
        found = re.search(rf"-{kind}([1-9][0-9]*)-", self.probe.fingerprint)
        return int(found[1]) if found else 1

    @property
    def kv_cache_tokens(self) -> int | None:
        """Of one rank."""
        tokens = self.metrics.cache_config.get("kv_cache_size_tokens", "")
        return int(tokens) if tokens.isdecimal() else None

    def exceeded_limit(self, shape: BatchShape) -> str | None:
        if sum(shape.prompt_lengths.values()) > self.max_streams:
            return f"the {self.max_streams} streams that this client can open"
        lengths = list(Counter(shape.prompt_lengths).elements())
        if sum(lengths) > MAX_PROMPT_TOKENS:
            return f"the {MAX_PROMPT_TOKENS:,} prompt tokens that this client holds at once"
        return self._rank_limit(lengths, shape.output_len)

    def caveats(self) -> list[Caveat]:
        caveats = [*self.probe.caveats, *self._announcer.caveats()]
        # Under external or hybrid load balancing, a front end has only its own node's ranks.
        if self.metrics and (total := self.parallel_size("dp")) > self.info.num_ranks:
            caveats.append(ServerKind.MISSING_RANKS(reached=self.info.num_ranks, total=total))
        return caveats

    def run(self, prompts: Iterable[list[int]], output_len: int) -> Run:
        """Requests arrive in turns, so outputs are as much longer as it takes to overlap."""
        texts, lengths = zip(*((prompt_text(each), len(each)) for each in prompts), strict=True)
        key, batch = (len(lengths), sum(lengths)), len(lengths)
        most = max(output_len, self._longest_output(lengths))
        enough = max(1, (output_len - WARM_UP_STEPS - 2) * 3 // 4)
        max_tokens = output_len + self._head_starts.get(key, self._first_head_start(lengths))
        earlier = None
        while True:
            max_tokens = min(max_tokens, most)
            seen = self._send(texts, lengths, max_tokens)
            if isinstance(seen, Stagger):
                has_waited = seen.first_ended_at > PATIENCE_SECONDS or max_tokens == most
                if has_waited and earlier and _shows_a_limit(earlier, seen):
                    raise BatchRefused(ADMISSION_LIMIT, seen.num_started)
                if max_tokens == most:
                    raise NeverTogether(
                        f"the server had begun {seen.num_started} requests when the first ended, "
                        "and there is no room for longer outputs"
                    )
                earlier, max_tokens = seen, max_tokens * 4
                continue
            timed = seen.timed_tokens
            if timed >= enough or seen.accounts.preemptions or max_tokens == most:
                self._head_starts[key] = max(0, max_tokens - timed - WARM_UP_STEPS - 2) * 3 // 2
                workers = self.workers_per_rank * min(batch, self.info.num_ranks)
                run = seen.to_run(workers, output_len)
                run.leave_out_tails(lengths, self.uncached_prompt_tokens)
                return run
            earlier, max_tokens = None, 2 * max_tokens - timed

    @property
    def num_front_ends(self) -> int:
        return len(self.front_ends.clients)

    @property
    def caches_prefixes(self) -> bool:
        return self.metrics.cache_config.get("enable_prefix_caching") == "True"

    @property
    def prefill_rules(self) -> PrefillRules | None:
        if not self.metrics:  # Its prefix cache would be taken to be off.
            raise KVFillError(
                "sizing a replica that prefills needs the server's own /metrics, which tell of its "
                "prefix cache: start it without --disable-log-stats, and reach it with no router"
            )
        return self.probe.prefill_rules

    def play(
        self,
        schedule: Iterable[Scheduled],
        lead: float,
        until: float,
        read_at: float,
        cached: Iterable[Scheduled] = (),
        grace: float = 0.0,
    ) -> Replay:
        workers, ranks = self.workers_per_rank * self.info.num_ranks, self.front_ends.routes
        earlier, timed = (
            [(each._replace(prompt=[]), prompt_text(each.prompt), len(each.prompt)) for each in x]
            for x in (cached, schedule)
        )

        def request_of(each: Scheduled, text: bytes, length: int, salt: str) -> Request:
            counts = self._counted_from <= MAX_STREAMS
            fields = self.bodies.streaming(each.output_len, counts) | {"cache_salt": salt}
            if each.uncached is None:  # With no header, the server chooses the rank.
                route = Route(self.front_ends.clients[each.route], {})
            else:
                route, fields = ranks[each.route], fields | tail_params(each.uncached, True)
            request = self.bodies.request(fields, text, length, route)
            return request._replace(at=each.at, after=each.after)

        def attempt() -> Replay:
            # Its requests share prefixes with each other, and with no earlier ones.
            salt, began = self.bodies.new_salt(), time.perf_counter()
            if earlier:
                load = LoadGenerator(self.front_ends, [request_of(*each, salt) for each in earlier])
                load.run(to_the_end)
                read_answers(load)  # for the errors in them
            seconds, requests = time.perf_counter() - began, [request_of(*x, salt) for x in timed]
            load = LoadGenerator(self.front_ends, requests, until, expects_refusals=True)
            return replace(replayed(load, lead, read_at, workers, grace), warm_up_seconds=seconds)

        if self._counted_from > MAX_STREAMS:
            with suppress(UncountedTokens):
                return attempt()
            self._counted_from = 1
        return attempt()

    def tokenize(self, requests: Sequence[Mapping[str, Any]]) -> list[list[int]]:
        """Each is a body for /tokenize, less the model."""
        client = self.front_ends.first

        async def ask(session: aiohttp.ClientSession) -> list[bytes]:
            bodies = [{**request, "model": self.card.name} for request in requests]
            return await asyncio.gather(*(client.read(session, "/tokenize", b) for b in bodies))

        answers = client.run(ask)
        try:
            return [list(client.parse(data, "/tokenize")["tokens"]) for data in answers]
        except (LookupError, TypeError):
            raise client.unexpected("/tokenize", answers[0]) from None

    def _first_head_start(self, lengths: Sequence[int]) -> int:
        if len(lengths) == 1:
            return 0
        prefills = self.probe.accounts.prefilled_tokens > 0
        tail = self.info.max_model_len if prefills else self.uncached_prompt_tokens or 0
        prefilled = sum(min(length, tail) for length in lengths) // self.info.num_ranks
        return FIRST_HEAD_START + prefilled // SMALL_TOKEN_BUDGET

    def _rank_limit(self, lengths: Sequence[int], output_len: int) -> str | None:
        by_rank = lengths_by_rank(lengths, self.info.num_ranks)
        return next(
            filter(None, (self.limits.exceeded(each, output_len) for each in by_rank)), None
        )

    def _longest_output(self, lengths: Sequence[int]) -> int:
        room = min(self.info.max_model_len - max(lengths), 1 << 16)
        return largest_passing(lambda tokens: not self._rank_limit(lengths, tokens), room)

    def _send(
        self, prompts: Sequence[bytes], lengths: Sequence[int], max_tokens: int
    ) -> ObservedBatch | Stagger:
        front_ends, counts = self.front_ends, len(lengths) >= self._counted_from
        fields = self.bodies.streaming(max_tokens, counts) | tail_params(
            self.uncached_prompt_tokens
        )
        requests = self.bodies.batch(fields, prompts, lengths, front_ends.routes)
        before = front_ends.metrics()
        load = LoadGenerator(front_ends, requests, expects_refusals=True)
        load.run(together)
        try:
            answers = read_answers(load)
        except UncountedTokens:
            if counts:
                raise
            answers, self._counted_from = [], len(lengths)
        if load.stagger or load.refused:
            time.sleep(0.2)  # for the requests that were still on their way
        expected = before.total("generation_tokens") + load.finished.sum() * max_tokens
        after = front_ends.metrics(
            lambda now: (
                now.total("generation_tokens") >= expected
                and now.num_requests <= before.num_requests
            )
        )
        if load.refused:
            raise BatchRefused(QUEUE_LIMIT, len(lengths) - len(load.refused))
        if load.stagger:
            return load.stagger
        if not answers:
            return self._send(prompts, lengths, max_tokens)
        return ObservedBatch(load, answers, before, after)


def _shows_a_limit(earlier: Stagger, later: Stagger) -> bool:
    """Whether the next request waited for another to end, both times.

    One that is only slow to begin, as with a real prefill, begins at about the same time in each.
    """
    wait, earlier_wait = (each.next_started_at - each.first_ended_at for each in (later, earlier))
    return (
        later.num_started <= earlier.num_started
        and later.first_ended_at > 1.5 * earlier.next_started_at
        and wait <= 1.5 * earlier_wait + 0.2 * later.first_ended_at
    )


def _allow_many_descriptors() -> int:
    """Returns how many streams can be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, MAX_STREAMS + SPARE_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_STREAMS, soft - SPARE_DESCRIPTORS)
