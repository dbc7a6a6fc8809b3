"""What receipts, metrics and the client's own clock say of a load."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvfill.measure.backend import Timeline
from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.http.answers import Answer, Arrival
from kvfill.measure.engines.http.caveats import ServerKind
from kvfill.measure.engines.http.load import LoadGenerator
from kvfill.measure.engines.http.metrics import Metrics
from kvfill.measure.results.timer import Gaps

# Chunks that follow each other within this share of a token's mean time were held back together.
BURST = 0.05
# The client is the bottleneck beyond this share of its time, or with this share of chunks late.
BUSY, LATE = 0.9, 0.01
# A request goes on for up to this long after a hang-up. Tokens beyond that are another client's.
ABORT_SECONDS, FOREIGN = 1.0, 0.02
# vLLM observes this for each request in each step after its first, by the engine core's clock.
STEP_SECONDS = "inter_token_latency_seconds"


class Accounts:
    """What was done for some requests, by their receipts or else by how far the metrics rose."""

    def __init__(self, answers: Sequence[Answer], lengths: Sequence[int], counted: Metrics) -> None:
        self._lengths, self._counted = lengths, counted
        receipts = [answer.receipt for answer in answers if answer.receipt]
        self.receipts: list[dict[str, Any]] = receipts if len(receipts) == len(lengths) else []

    @property
    def has_connector(self) -> bool:
        return bool(self.receipts) or self._counted.has("kvfill_tokens_filled")

    @property
    def fidelities(self) -> set[str]:
        if self.receipts:
            return {str(each["fidelity"]) for each in self.receipts if each.get("fidelity")}
        filled = self._counted.by("fidelity", "kvfill_requests_filled")
        return {fidelity for fidelity, count in filled.items() if count}

    @property
    def prefilled_tokens(self) -> int:
        if self.receipts:
            return sum(each.get("tokens_computed", 0) for each in self.receipts)
        if self.has_connector:
            return int(self._counted.total("kvfill_tokens_computed"))
        # Unless vLLM says otherwise, all were: no two requests share a salt.
        computed = self._counted.by("source", "prompt_tokens_by_source").get("local_compute")
        return max(0, int(computed or sum(self._lengths)) - len(self._lengths))

    @property
    def preemptions(self) -> int:
        if self.receipts:
            return sum(each.get("refills", 0) + each.get("recomputes", 0) for each in self.receipts)
        return int(self._counted.total("num_preemptions"))

    def fill_ms(self, num_workers: int) -> float | None:
        """None where something was filled, and no metric says for how long."""
        if self.fidelities and not self._counted.has("kvfill_fill_seconds"):
            return None
        return self._counted.total("kvfill_fill_seconds") * 1000 / num_workers


def timeline_of(
    streams: Sequence[Sequence[Arrival]], steps_per_chunk: float | None, preempted: bool = False
) -> Timeline:
    """`steps_per_chunk` is None without speculation, where every token is a step."""
    rows = [(index, *each) for index, stream in enumerate(streams) for each in stream]
    request, time, tokens, chunks = np.array(rows).reshape(-1, 4).T
    until = math.inf
    if preempted:  # Its stream fell silent, until another request had ended.
        end = min(stream[-1].time for stream in streams)
        until = min(max((a.time for a in stream if a.time < end), default=0) for stream in streams)
    steps = tokens if steps_per_chunk is None else chunks * steps_per_chunk
    return Timeline(request.astype(np.int64), time, tokens.astype(np.int64), steps, until=until)


def without_bursts(stream: Sequence[Arrival]) -> list[Arrival]:
    token_seconds = (stream[-1].time - stream[0].time) / sum(each.num_tokens for each in stream)
    merged = [stream[0]]
    for before, arrival in itertools.pairwise(stream):
        if arrival.time - before.time < BURST * token_seconds:
            time, tokens, chunks = merged[-1]
            merged[-1] = Arrival(time, tokens + arrival.num_tokens, chunks + arrival.num_chunks)
        else:
            merged.append(arrival)
    return merged


def mean_gap(stream: Sequence[Arrival]) -> float:
    chunks = sum(each.num_chunks for each in stream[1:])
    return (stream[-1].time - stream[0].time) / chunks if chunks else math.inf


class Observed:
    """`before` and `after` are the server's metrics, which may be empty."""

    def __init__(
        self, load: LoadGenerator, answers: Sequence[Answer], before: Metrics, after: Metrics
    ) -> None:
        self.load, self.answers, self.before, self.counted = (
            load,
            answers,
            before,
            after.since(before),
        )
        self.lengths = [request.prompt_len for request in load.requests]
        self.streams = [without_bursts(each.arrivals) if each.arrivals else [] for each in answers]
        self.scraped = [Metrics(*scrape.texts) for scrape in load.scrapes]
        ended = np.flatnonzero(load.finished)
        self.of_ended = self.accounts = Accounts(
            [answers[index] for index in ended],
            [self.lengths[index] for index in ended],
            self.counted,
        )
        # Only a request that ended has a receipt, and only the metrics know of the others.
        of_all = Accounts([], self.lengths, self.counted)
        if (
            len(ended) < len(answers)
            and self.counted
            and (of_all.has_connector or not self.of_ended.receipts)
        ):
            self.accounts = of_all
        _, tokens, chunks = np.array([(0, 0, 0), *itertools.chain(*self.streams)]).sum(axis=0)
        generated = self.counted.total("generation_tokens")
        self.foreign_tokens = max(0, round(generated - tokens - self._unheard_tokens(tokens)))
        self.steps_per_chunk = None  # without speculation
        if after.num_speculative_tokens:
            steps = self.counted.total(f"{STEP_SECONDS}_count") + sum(map(bool, self.streams))
            self.steps_per_chunk = max(
                1.0, tokens / max(1, chunks) / max(1, generated / max(1, steps))
            )

    def caveats(self, gaps: Gaps, others: int = 0, parts: int = 1) -> Iterator[Caveat]:
        """`others` are foreign requests. The client must keep up in each of the `parts`."""
        if others > 0 or self.before.num_requests or self.foreign_tokens:
            got = f", which got {self.foreign_tokens} tokens" if self.foreign_tokens else ""
            yield ServerKind.FOREIGN_TRAFFIC(tokens=got)
        arrivals = itertools.chain(*self.streams)
        chunks = [each.num_chunks for each in arrivals if gaps.start < each.time <= gaps.end]
        # The client did not get these before the next one.
        late = 1 - len(chunks) / sum(chunks) if chunks else 0.0
        edges = np.linspace(gaps.start, gaps.end, parts + 1)
        busy = max(itertools.starmap(self.load.busy_share, itertools.pairwise(edges)))
        if busy > BUSY or late > LATE:
            who = "client" if busy > BUSY else "client, or something between it and the engine,"
            yield ServerKind.SLOW_CLIENT(who=who, busy=busy, late=late)
        elif gaps.is_bunched:
            yield ServerKind.BUNCHED_TOKENS()

    def _unheard_tokens(self, heard: float) -> float:
        """The most of our own that the server can have counted, and the client not."""
        uncounted = sum(answer.uncounted for answer in self.answers)
        cut = np.count_nonzero(~self.load.finished)
        if not cut:
            return uncounted
        quickest = min(map(mean_gap, filter(None, self.streams)), default=math.inf)
        return float(uncounted + heard * FOREIGN + cut * (1 + ABORT_SECONDS / quickest))


def engine_step_ms(risen: Metrics) -> float | None:
    steps = risen.total(f"{STEP_SECONDS}_count")
    return 1000 * risen.total(f"{STEP_SECONDS}_sum") / steps if steps > 0 else None
