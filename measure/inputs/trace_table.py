"""A whole trace as arrays, so that millions of requests take little memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.errors import KVFillError
from kvfill.text import counted

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Lengths: TypeAlias = tuple[Floats, Floats]  # each row's input and output, or NaN
UNKNOWN = -1
REQUEST = np.dtype(
    [
        ("prompt_len", np.int64),  # its whole context on arrival
        ("output_len", np.int64),
        ("time", np.float64),  # in seconds; NaN if the file gives none, and below 0 in a warm-up
        ("delay", np.float64),  # NaN unless it comes this long after its session's previous turn
        ("session", np.int32),  # the index of its first turn, which may be itself
        ("scope", np.int32),  # Equal block IDs mean equal tokens only within one.
        ("first_id", np.int32),  # where its block IDs begin
        ("num_ids", np.int32),
        ("continues", np.bool_),  # Its prompt begins with that of its session's previous turn.
    ]
)


@dataclass(frozen=True)
class Trace:
    name: str
    requests: NDArray[np.void]  # of REQUEST
    block_ids: NDArray[np.uint32]
    block_size: int | None  # None if no size fits the IDs
    has_outputs: bool = True
    # Why the times cannot be used, if the file has some.
    time_fault: str | None = None
    began_at: datetime | None = None  # the log's own date of time 0, if it has dates

    def __len__(self) -> int:
        return len(self.requests)

    def take(self, which: Ints | NDArray[np.bool_] | slice) -> Self:
        return replace(self, requests=self.requests[which])

    @property
    def has_times(self) -> bool:
        return not np.isnan(self.requests["time"]).all()

    @property
    def opens_a_session(self) -> NDArray[np.bool_]:
        """Of a whole trace, before anything is taken from it."""
        opens: NDArray[np.bool_] = self.requests["session"] == np.arange(len(self), dtype=np.int32)
        return opens

    def requests_per_s(self) -> float | None:
        """One over the mean time between arrivals, if turns take no time to decode."""
        if self.time_fault or not self.has_times:
            return None
        span = float(np.ptp(arrival_times(self.requests, 0.0)))
        return (len(self) - 1) / span if span else None


def arrival_times(requests: NDArray[np.void], pace: float) -> Floats:
    """A turn with a delay waits for the one before it, of which a token takes `pace` seconds."""
    times: Floats = requests["time"]
    if np.isnan(requests["delay"]).all():
        return times
    order = np.argsort(requests["session"], kind="stable")
    delays, decoding = requests["delay"][order], requests["output_len"][order] * pace
    follows = ~np.isnan(delays) & (np.diff(requests["session"][order], prepend=-1) == 0)
    elapsed = np.cumsum(np.where(follows, delays + np.roll(decoding, 1), 0))
    opener = np.maximum.accumulate(np.where(follows, 0, np.arange(len(order))))
    times = times.copy()
    times[order] = times[order][opener] + elapsed - elapsed[opener]
    return times


def decoding_requests(trace: Trace, say: Callable[[str], object]) -> NDArray[np.bool_]:
    """Which requests decode at all. Those with no output length are given the others' mean."""
    outputs = trace.requests["output_len"]
    decodes: NDArray[np.bool_] = (trace.requests["prompt_len"] >= 2) & (outputs != 0)
    if not decodes.any():
        raise KVFillError(f"{trace.name} holds no request with a prompt of 2 tokens and an output")
    if idle := int(np.count_nonzero(~decodes)):
        say(f"Left out {counted(idle, 'request')} with no output, or a prompt under two tokens.")
    is_known = decodes & (outputs != UNKNOWN)
    if is_known.any() and (is_known != decodes).any():
        outputs[outputs == UNKNOWN] = mean = round(outputs[is_known].mean())
        say(f"Those with no output length count with the others' mean, {mean}.")
    return decodes
