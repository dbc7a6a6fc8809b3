"""How long a point runs on a GPU, which under load takes a while to reach its power limit."""

import math
from collections.abc import Sequence

from kvfill.measure.backend import Backend, Run
from kvfill.measure.config import (
    MAX_GROWTH_TO_SETTLE,
    MAX_SECONDS_TO_SETTLE,
    SETTLING_SECONDS,
    TIMED_SECONDS,
)
from kvfill.measure.stats.timer import Timing, first_token_ms, time_run


class Settling:
    """Follows one point's runs. Off a GPU every run counts, and none is added."""

    def __init__(self, is_on_gpu: bool) -> None:
        self._is_on_gpu = is_on_gpu
        self._loaded_seconds = self._timed_seconds = 0.0

    def counts(self, run: Run, timing: Timing) -> bool:
        """Whether the card had been under load for long enough when this run began to decode."""
        waited = self._loaded_seconds + first_token_ms(run.timeline).max() / 1000
        self._loaded_seconds += run.timeline.time.max()
        if self._is_on_gpu and waited < SETTLING_SECONDS:
            return False
        self._timed_seconds += timing.seconds
        return True

    @property
    def wants_more(self) -> bool:
        is_short = self._timed_seconds < TIMED_SECONDS
        return self._is_on_gpu and is_short and self._loaded_seconds < MAX_SECONDS_TO_SETTLE


def settled_run(backend: Backend, prompts: Sequence[list[int]], output_len: int) -> Run:
    """The first run of these prompts that counts, or that cannot be timed at all."""
    settling = Settling(backend.info.is_on_gpu)
    while True:
        run = backend.run(prompts, output_len)
        if (timing := time_run(run)) is None or settling.counts(run, timing):
            return run


def settled_output_len(timing: Timing, output_len: int, context: int, repeats: int) -> int:
    """Few long runs leave the card less idle than many short ones, but their contexts grow."""
    wanted = math.ceil(1000 * TIMED_SECONDS / repeats / timing.tpot_ms_mean)
    return max(output_len, min(wanted, output_len + int(MAX_GROWTH_TO_SETTLE * context)))
