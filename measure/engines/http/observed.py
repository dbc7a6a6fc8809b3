"""What receipts, metrics and the client's own clock say of one batch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvfill.measure.backend import DraftEvent, Run, Timeline
from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.http.answers import Answer, Arrival
from kvfill.measure.engines.http.caveats import ServerKind
from kvfill.measure.engines.http.metrics import Metrics
from kvfill.measure.engines.http.ranks import lengths_by_rank
from kvfill.measure.engines.http.streams import Streams
from kvfill.measure.results.timer import Window, steady_window

# Chunks that follow each other within this share of a token's mean time were held back together.
BURST = 0.05
# The client is the bottleneck beyond this share of its time, or with this share of chunks late.
BUSY, LATE = 0.9, 0.01
# How much slower or fuller than another one request or rank may be.
UNEVEN = 1.15
# How far contexts may grow before the timing starts.
GROWTH = 0.1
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


class Observed:
    """`before` and `after` are the server's metrics, which may be empty."""

    def __init__(
        self,
        streams: Streams,
        answers: Sequence[Answer],
        lengths: Sequence[int],
        before: Metrics,
        after: Metrics,
    ) -> None:
        self._streams, self._answers, self._lengths = streams, answers, lengths
        self._before, self._counted = before, after.since(before)
        self._at_start, self._at_end = (Metrics(*texts) for texts in streams.scrapes or [[], []])
        self._arrivals = [without_bursts(answer.arrivals) for answer in answers]
        self.accounts = Accounts(answers, lengths, self._counted)
        _, num_tokens, num_chunks = np.array(list(itertools.chain(*self._arrivals))).sum(axis=0)
        self._foreign_tokens = max(0, int(self._counted.total("generation_tokens") - num_tokens))
        steps_per_chunk = None
        if after.num_speculative_tokens:
            steps = self._counted.total(f"{STEP_SECONDS}_count") + len(lengths)
            steps_per_chunk = 1.0 if self._foreign_tokens else max(1.0, steps / num_chunks)
        timeline = timeline_of(self._arrivals, steps_per_chunk, self.accounts.preemptions > 0)
        self._timeline = timeline._replace(not_before=streams.scraped_at)
        self._window = steady_window(self._timeline, len(lengths))

    @property
    def timed_tokens(self) -> int:
        """The fewest that a request got while all were decoding."""
        window = self._window
        return int(window.of_each_request(window.num_tokens).min()) if window else 0

    def to_run(self, num_workers: int, output_len: int) -> Run:
        run = Run(
            token_ids=[answer.token_ids for answer in self._answers],
            timeline=self._timeline,
            sent_at=self._streams.began_at,
            prefilled_tokens=self.accounts.prefilled_tokens,
            preemptions=self.accounts.preemptions,
            fidelities=self.accounts.fidelities,
            fill_ms=self.accounts.fill_ms(num_workers),
        )
        if window := self._window:
            run.caveats = list(self._caveats(window, output_len))
            # The metrics count drafts over the whole run, and not by the step.
            drafted = int(self._counted.total("spec_decode_num_draft_tokens"))
            accepted = int(self._counted.total("spec_decode_num_accepted_tokens"))
            run.drafts = [DraftEvent(window.end, drafted, accepted)]
            within = self._at_end.since(self._at_start)
            if (steps := within.total(f"{STEP_SECONDS}_count")) > 0:
                run.engine_step_ms = 1000 * within.total(f"{STEP_SECONDS}_sum") / steps
            usages = list(self._at_start.by("engine", "kv_cache_usage_perc").values())
            # A batch that ended before the answer came has already freed its blocks.
            if usages and self._at_start.num_requests >= len(self._lengths):
                run.cache_usage = float(np.mean(usages))
        return run

    def _caveats(self, window: Window, output_len: int) -> Iterator[Caveat]:
        batch = len(self._lengths)
        others = max(self._before.num_requests, self._at_start.num_requests - batch)
        if others or self._foreign_tokens:
            got = f", which got {self._foreign_tokens} tokens" if self._foreign_tokens else ""
            yield ServerKind.FOREIGN_TRAFFIC(tokens=got)
        elif imbalance := self._imbalance():
            yield ServerKind.UNEVEN_RANKS(loads=imbalance)

        steps = window.of_each_request(window.ms) / window.of_each_request(window.num_steps)
        if steps.max() > UNEVEN * steps.min() and not window.is_bunched:
            yield ServerKind.UNEVEN_PACE(least=steps.min(), most=steps.max())

        arrivals = list(itertools.chain(*self._arrivals))
        chunks = [each.num_chunks for each in arrivals if window.start < each.time <= window.end]
        late = 1 - len(chunks) / sum(chunks)  # The client did not get these before the next one.
        busy = self._streams.busy_share(window.start, window.end)
        if busy > BUSY or late > LATE:
            who = "client" if busy > BUSY else "client, or something between it and the engine,"
            yield ServerKind.SLOW_CLIENT(who=who, busy=busy, late=late)
        elif window.is_bunched:
            yield ServerKind.BUNCHED_TOKENS()

        grown = sum(each.num_tokens for each in arrivals if each.time <= window.start) / batch
        if grown > max(output_len, GROWTH * sum(self._lengths) / batch):
            yield ServerKind.CONTEXTS_GREW(tokens=grown)

    def _imbalance(self) -> str | None:
        counts = self._counted.by("engine", "request_success")
        if len(counts) > 1 and max(counts.values()) > min(counts.values()):
            return f"served {', '.join(f'{count:g}' for count in counts.values())} requests"
        loads = [sum(each) for each in lengths_by_rank(self._lengths, self._before.num_ranks)]
        if max(loads) > UNEVEN * min(loads):
            return f"hold from {min(loads)} to {max(loads)} tokens"
        return None
