"""All that a sweep knows of an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# The topic of a doubt that says why a run could not be timed.
NEVER_TOGETHER = "never together"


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


class BatchShape(NamedTuple):
    prompt_lengths: Mapping[int, int]  # how many requests have each length
    output_len: int
    may_prefill: bool  # A real prefill can hold more blocks than the decoding after it.


class TokenEvents(NamedTuple):
    """One entry for each time that a request got tokens, in the order of time."""

    request: NDArray[np.int64]  # the index of its prompt
    time: NDArray[np.float64]  # seconds since the batch was sent
    num_tokens: NDArray[np.int64]


class DraftEvent(NamedTuple):
    """The draft tokens that one step verified, over the whole batch."""

    time: float
    drafted: int
    accepted: int


class DeviceEvent(NamedTuple):
    """A decode step's time on the device, and when the engine reported it."""

    time: float
    step_ms: float


@dataclass
class Run:
    """One batch, from being sent until its last token."""

    token_ids: list[list[int]]
    events: TokenEvents
    drafts: list[DraftEvent] = field(default_factory=list)
    device_steps: list[DeviceEvent] = field(default_factory=list)
    prefilled_tokens: int = 0
    preemptions: int = 0
    first_preempted_at: float | None = None
    fidelities: set[str] = field(default_factory=set)
    fill_ms: float = 0.0  # on one worker
    counts: dict[str, float] = field(default_factory=dict)  # the connector's counters
    cache_usage: float | None = None  # once every request has its first token
    # What else may have bent its timing: a clause for each topic.
    doubts: dict[str, str] = field(default_factory=dict)


class BatchRefused(Exception):
    """An engine whose limits cannot be asked for has shown one."""

    def __init__(self, limit: str, largest_batch: int) -> None:
        super().__init__(limit, largest_batch)
        self.limit, self.largest_batch = limit, largest_batch


class Backend(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    def exceeded_limit(self, shape: BatchShape) -> str | None:
        """What keeps these requests from decoding together to their end, if anything does."""

    def run(self, prompts: Sequence[list[int]], output_len: int) -> Run:
        """Decode greedily. The engine is idle before and after, with every block free.

        It may raise `BatchRefused`.
        """

    def warnings(self) -> list[str]:
        """Those of the connector and its strategy since the engine started."""
