"""All that a job knows of an engine: requests go in, and one timeline of tokens comes out."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.caveats import Caveat

# The batch that a search is taken to reach, for sizing a starter recording and a server.
SEARCHED_BATCH = 4096
# What the client of a server holds at once. A stream takes a descriptor and a port, and a prompt
# token about seven bytes.
MAX_STREAMS, MAX_PROMPT_TOKENS = 1 << 14, 1 << 28


@dataclass(frozen=True)
class EngineInfo:
    max_model_len: int
    max_model_len_source: str  # what set it, in a user's words
    vocab_size: int
    seed: int
    max_num_batched_tokens: int
    num_speculative_tokens: int = 0
    is_moe: bool = False
    num_ranks: int = 1  # data-parallel ones
    # Output beyond `output_len` that a batch may need while its requests arrive one by one.
    head_start_tokens: int = 0
    is_on_gpu: bool = False  # whose speed settles only after a while under load


class BatchShape(NamedTuple):
    prompt_lengths: Mapping[int, int]  # how many requests have each length
    output_len: int
    may_prefill: bool  # A real prefill can hold more blocks than the decoding after it.


class Timeline(NamedTuple):
    """One entry for each time that a request got tokens. A request's are in the order of time."""

    request: NDArray[np.int64]  # the index of its prompt
    time: NDArray[np.float64]  # seconds since the batch was sent
    num_tokens: NDArray[np.int64]
    num_steps: NDArray[np.float64]  # that made them: above 1 where a stream delivered them together
    # The backend knows that whatever is outside these is disturbed, as after a preemption.
    not_before: float = 0.0
    until: float = math.inf


class DraftEvent(NamedTuple):
    """The draft tokens that one step verified, over the whole batch."""

    time: float
    drafted: int
    accepted: int


class DeviceEvent(NamedTuple):
    """A decode step's time on the device, and when the worker began it."""

    time: float
    step_ms: float


@dataclass
class Run:
    """One batch, from being sent until its last token."""

    token_ids: list[list[int]]  # of each request; empty where a server was not asked for them
    timeline: Timeline
    sent_at: float = 0.0  # the timeline's zero, by `perf_counter`
    drafts: list[DraftEvent] = field(default_factory=list)
    device_steps: list[DeviceEvent] = field(default_factory=list)
    prefilled_tokens: int = 0
    preemptions: int = 0
    fidelities: set[str] = field(default_factory=set)
    fill_ms: float | None = 0.0  # on one worker; None if a server does not tell
    counts: dict[str, float] = field(default_factory=dict)  # the connector's counters
    cache_usage: float | None = None  # once every request has its first token
    engine_step_ms: float | None = None  # the mean step by a server's own clock
    cuda_graph: bool | None = None  # whether its steps ran in a CUDA graph
    power_w: float | None = None  # of one GPU, while it decoded
    clock_mhz: float | None = None
    client_was_slow: bool = False  # so its times are not the server's
    caveats: list[Caveat] = field(default_factory=list)  # of the point that it is a run of

    def leave_out_tails(self, lengths: Iterable[int], tail: int | None) -> None:
        """They were asked for, so they are no prefill that a fill failed to spare."""
        asked = sum(min(length, tail or 1) - 1 for length in lengths)
        if self.fidelities or self.prefilled_tokens <= asked:
            self.prefilled_tokens = max(0, self.prefilled_tokens - asked)


def tail_params(tail: int | None, approximate: bool = False) -> dict[str, Any]:
    """The fields by which a request leaves its last tokens to the engine."""
    params = {"uncached_prompt_tokens": tail} | ({"approximate": True} if approximate else {})
    return {"kv_transfer_params": {"kvfill": params}} if tail else {}


class Scheduled(NamedTuple):
    prompt: list[int]
    output_len: int
    at: float  # seconds after the start, or after the end of the request that it follows
    after: int | None  # that one's index
    route: int  # which front end gets it, or with `uncached` which data-parallel rank
    # On a replica that prefills: so many of its last tokens are computed, unless the prefix cache
    # has them. The rest is filled.
    uncached: int | None = None


class PrefillRules(NamedTuple):
    """How the scheduler of each data-parallel rank prefills."""

    token_budget: int  # of a step
    longest_chunk: int  # of one request in a step
    block_size: int
    has_only_full_attention: bool
    ranks_step_together: bool  # Then one's prefill holds up the decoding of all.
    stages: int  # of its pipeline, each of which can work on a chunk of its own


class CacheReading(NamedTuple):
    """The share of the KV cache in use."""

    time: float
    fullest: float  # of the ranks


@dataclass
class Replay:
    """A schedule, from its start until its last token or until time was up."""

    timeline: Timeline
    # For each request. The times are infinite for one that was never sent.
    due_at: NDArray[np.float64]
    sent_at: NDArray[np.float64]
    finished: NDArray[np.bool_]
    seconds: float
    speculates: bool = False
    preemptions: int = 0
    prefilled_tokens: int = 0
    fidelities: set[str] = field(default_factory=set)
    readings: list[CacheReading] = field(default_factory=list)
    fill_share: float | None = None  # of a worker's time
    engine_step_ms: float | None = None
    refused: list[int] = field(default_factory=list)  # The server had no room in its queue.
    prefix_hit_rate: float | None = None  # of the prompt tokens that were not filled
    warm_up_seconds: float = 0.0  # that it took to fill the prefix cache
    client_was_slow: bool = False
    caveats: list[Caveat] = field(default_factory=list)


class BatchRefused(Exception):
    """An engine whose limits cannot be asked for has shown one."""

    def __init__(self, limit: str, largest_batch: int) -> None:
        super().__init__(limit, largest_batch)
        self.limit, self.largest_batch = limit, largest_batch


class NeverTogether(Exception):
    """The whole batch could not be made to decode at once, for the reason given."""


class Backend(Protocol):
    uncached_prompt_tokens: int | None  # of each request in `run`

    @property
    def info(self) -> EngineInfo: ...

    def exceeded_limit(self, shape: BatchShape) -> str | None:
        """What keeps these requests from decoding together to their end, if anything does."""

    def run(self, prompts: Iterable[list[int]], output_len: int) -> Run:
        """The engine is idle before and after, with every block free.

        It may raise `BatchRefused` or `NeverTogether`.
        """

    def caveats(self) -> list[Caveat]:
        """Those of the connector and its strategy since the engine started."""


class TrafficBackend(Backend, Protocol):
    @property
    def num_front_ends(self) -> int: ...

    @property
    def caches_prefixes(self) -> bool: ...

    @property
    def prefill_rules(self) -> PrefillRules | None:
        """None unless its connector tells them. It raises if its prefix cache cannot be seen."""

    def play(
        self,
        schedule: Iterable[Scheduled],
        lead: float,
        until: float,
        read_at: float,
        cached: Iterable[Scheduled] = (),
        grace: float = 0.0,
    ) -> Replay:
        """No request waits for the server. Timing starts at `lead`, and ends at `until`.

        In between, the cache's use is read only at `read_at`. The `cached` requests run first, and
        leave their prompts in the prefix cache. It hangs up once every request has a first token,
        or `grace` seconds after the end.
        """


def largest_passing(passes: Callable[[int], bool], most: int) -> int:
    """Doubles and then bisects, so it never tries more than twice the answer. 0 if none passes."""
    good, bad = 0, most + 1
    while bad - good > 1:
        trial = min(max(1, 2 * good), most) if bad > most else (good + bad) // 2
        good, bad = (trial, bad) if passes(trial) else (good, trial)
    return good
