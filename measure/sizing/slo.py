"""What a pool must meet in every window. Trials and the simulation are held to the same rules."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.results.intervals import steps_for
from kvfill.measure.sizing.result import Failure

# The queue has grown once more than this share of the requests wait too long for a first token.
QUEUED_SHARE = 0.05
# A wait may be a second, or a twentieth of a short window, and always a few tokens.
WAIT_SECONDS, WAIT_SHARE, WAIT_TOKENS = 1.0, 0.05, 5
# With fewer, one long prompt in a quiet minute would decide the answer.
FEWEST_FIRST_TOKENS = 20
TICKS = 12  # A window begins so many times in the length of one.

Tallies: TypeAlias = NDArray[np.void]  # of TALLY
# What happened in one window. A time is that of a token, or a request's own mean time for one.
TALLY = np.dtype(
    [
        (name, np.float64)
        for name in (
            *("start", "percentile_s", "peak_requests", "peak_cache"),
            *("first_percentile_s", "own_first_total_s"),
            # The rest add up over replicas.
            *("times", "total_s", "slow_times", "tokens"),
            *("requests", "queued", "preemptions", "refused"),
            *("first_tokens", "first_total_s", "slow_first_tokens"),
        )
    ]
)
SUMS = (TALLY.names or ())[6:]
FIRST_TOKENS = [name for name in TALLY.names or () if "first" in name]


class SLO(NamedTuple):
    seconds: float  # for a token
    percentile: float | None
    of_requests: bool
    window: float
    first_token: float | None = None  # in seconds, on a replica that prefills
    decodes: bool = True

    @property
    def fewest_first_tokens(self) -> int:
        """That a window is judged by."""
        return max(FEWEST_FIRST_TOKENS, steps_for(self.percentile) if self.percentile else 0)

    def scaled(self, factor: float) -> "SLO":
        first_token = self.first_token and factor * self.first_token
        return self._replace(seconds=factor * self.seconds, first_token=first_token)

    @property
    def allowed_wait(self) -> float:
        return min(WAIT_SECONDS, WAIT_SHARE * self.window)

    def statistic(self, tallies: Tallies) -> Floats:
        """What is held to the target: the percentile, or the mean if that is higher."""
        seconds: Floats = np.maximum(mean_of(tallies), tallies["percentile_s"])
        return seconds

    def first_statistic(self, tallies: Tallies) -> Floats:
        """The same, of the times to the first token."""
        seconds: Floats = np.maximum(first_mean_of(tallies), tallies["first_percentile_s"])
        return seconds

    def missed(self, tallies: Tallies) -> dict[Failure, Any]:
        """For each rule, the windows that break it."""
        allowed = 1 - (self.percentile or 0) / 100
        is_slow = tallies["slow_times"] > (allowed + 1e-9) * tallies["times"] + 1e-6
        is_late = tallies["slow_first_tokens"] > (allowed + 1e-9) * tallies["first_tokens"] + 1e-6
        return {
            "first_token": is_late | (first_mean_of(tallies) > (self.first_token or np.inf)),
            "target": is_slow | (mean_of(tallies) > self.seconds * (1 + 1e-9)),
            "queue": tallies["queued"] > QUEUED_SHARE * tallies["requests"],
            "preemption": tallies["preemptions"] > 0,
            "refusal": tallies["refused"] > 0,
        }

    def failures(self, tallies: Tallies) -> list[Failure]:
        return [name for name, windows in self.missed(tallies).items() if windows.any()]


def mean_of(tallies: Tallies) -> Floats:
    mean: Floats = tallies["total_s"] / np.maximum(tallies["times"], 1e-6)
    return mean


def first_mean_of(tallies: Tallies) -> Floats:
    mean: Floats = tallies["first_total_s"] / np.maximum(tallies["first_tokens"], 1e-6)
    return mean
