"""What receipts, metrics and the client's own clock say of one batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from kvfill.measure.backend import TokenEvents
from kvfill.measure.engines.server.metrics import Metrics
from kvfill.measure.engines.server.ranks import lengths_by_rank
from kvfill.measure.engines.server.streams import Streams
from kvfill.measure.stats.stream_timing import Window, steady_window
from kvfill.measure.stats.timer import TimedRun, Timing

# The client is the bottleneck beyond this share of its time, or with this share of chunks late.
BUSY, LATE = 0.9, 0.01
# How much slower or fuller than another one request or rank may be.
UNEVEN = 1.15
# How far contexts may grow before the timing starts.
GROWTH = 0.1


class Evidence:
    """`before` and `after` are the server's metrics, which may be empty."""

    def __init__(
        self, streams: Streams, lengths: Sequence[int], before: Metrics, after: Metrics
    ) -> None:
        self._streams, self._lengths, self._before = streams, lengths, before
        self._answers = [streams.answers[index] for index in range(len(lengths))]
        self._during, self._counted = Metrics(streams.metrics_text), after.since(before)
        self._speculative = before.has("spec_decode_num_draft_tokens")
        self._arrivals = [answer.arrivals for answer in self._answers]
        self.num_tokens = sum(each.num_tokens for stream in self._arrivals for each in stream)
        receipts = [answer.receipt for answer in self._answers if answer.receipt]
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

    @cached_property
    def window(self) -> Window | None:
        return steady_window(self._arrivals, self._streams.scraped_at, self.preemptions > 0)

    def to_run(self, num_workers: int, output_len: int) -> TimedRun:
        rows = sorted(
            (arrival.time, request, arrival.num_tokens)
            for request, stream in enumerate(self._arrivals)
            for arrival in stream
        )
        time, request, num_tokens = np.array(rows).T
        usages = list(self._during.by("engine", "kv_cache_usage_perc").values())
        # A batch that ended before the answer came has already freed its blocks.
        was_running = self.window and self._during.num_requests >= len(self._lengths)
        timing = self._timing(self.window) if self.window else None
        return TimedRun(
            token_ids=[answer.token_ids for answer in self._answers],
            events=TokenEvents(request.astype(np.int64), time, num_tokens.astype(np.int64)),
            prefilled_tokens=self.prefilled_tokens,
            preemptions=self.preemptions,
            fidelities=self.fidelities,
            fill_ms=self._counted.total("kvfill_fill_seconds") * 1000 / num_workers,
            cache_usage=float(np.mean(usages)) if usages and was_running else None,
            doubts=dict(self._doubts(self.window, timing, output_len))
            if self.window and timing
            else {},
            timing=timing,
        )

    def _timing(self, window: Window) -> Timing:
        if not self._speculative:
            return window.timing(None)
        # vLLM observes this for each request in each step after its first.
        steps = self._counted.total("inter_token_latency_seconds_count") + len(self._lengths)
        chunks = sum(each.num_chunks for stream in self._arrivals for each in stream)
        return replace(
            window.timing(1.0 if self._foreign_tokens else max(1.0, steps / chunks)),
            drafted_tokens=int(self._counted.total("spec_decode_num_draft_tokens")),
            accepted_tokens=int(self._counted.total("spec_decode_num_accepted_tokens")),
        )

    @property
    def _foreign_tokens(self) -> int:
        return max(0, int(self._counted.total("generation_tokens")) - self.num_tokens)

    def _doubts(self, window: Window, timing: Timing, output_len: int) -> Iterator[tuple[str, str]]:
        batch = len(self._lengths)
        others = max(self._before.num_requests, self._during.num_requests - batch)
        if others or self._foreign_tokens:
            got = f", which got {self._foreign_tokens} tokens" if self._foreign_tokens else ""
            yield "foreign", f"the server also had foreign traffic: other clients' requests{got}"
        elif imbalance := self._imbalance():
            yield "imbalance", f"there is an imbalance between the ranks, which {imbalance}"

        steps = window.step_ms_of_each(self._speculative)
        if max(steps) > UNEVEN * min(steps) and not timing.is_bunched:
            ends = f"{min(steps):.3g} ms to {max(steps):.3g} ms"
            yield "pace", f"there is an imbalance in pace: requests' mean steps range from {ends}"

        busy = self._streams.busy_share(window.start, window.end)
        if busy > BUSY or window.late_share > LATE:
            who = "client" if busy > BUSY else "client, or something between it and the engine,"
            how = f"{busy:.0%} busy, with {window.late_share:.0%} of the chunks late"
            yield (
                "client",
                f"the {who} is a bottleneck ({how}), so percentiles are not the server's",
            )
        elif timing.is_bunched:
            what = "TPOT is the mean, and percentiles are smoothed"
            yield "chunks", f"chunks carried several steps' tokens, so {what}"

        if window.tokens_before > max(output_len, GROWTH * sum(self._lengths) / batch):
            grown = f"{window.tokens_before:.0f} tokens"
            yield "growth", f"contexts had grown by {grown} before the last request began"

    def _imbalance(self) -> str | None:
        counts = self._counted.by("engine", "request_success")
        if len(counts) > 1 and max(counts.values()) > min(counts.values()):
            return f"served {', '.join(f'{count:g}' for count in counts.values())} requests"
        loads = [sum(each) for each in lengths_by_rank(self._lengths, self._before.num_ranks)]
        if max(loads) > UNEVEN * min(loads):
            return f"hold from {min(loads)} to {max(loads)} tokens"
        return None
