"""Which steps count on a GPU, which under load takes a while to reach its power limit.

It also recovers while it waits for the next batch to be admitted. So a step counts only if the card
was at work for nearly all of the seconds before it.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kvfill.measure.backend import Backend, BatchShape, Run, largest_passing
from kvfill.measure.engines.caveats import EngineKind
from kvfill.measure.inputs.workload import has_room_for
from kvfill.measure.results.timer import Timing, first_token_ms, time_run

# A step counts after this long under load, and a point is timed for this long.
WARM_UP_SECONDS, TIMED_SECONDS = 2.0, 2.0
# To that end no run is added after this long, and an output grows by at most this of its context.
MAX_LOADED_SECONDS, MAX_GROWTH = 10.0, 0.04
STEADY_LOAD = 0.9  # of the time


class WarmUp:
    """Follows one point's runs. Off a GPU every run counts whole, and none is added."""

    def __init__(
        self, is_on_gpu: bool, output_len: int, lengthen: Callable[[float], int] = lambda _: 0
    ) -> None:
        """`lengthen` gives the nearest output length to one that it is asked for."""
        self.output_len = output_len  # for the next run
        self._is_on_gpu, self._lengthen = is_on_gpu, lengthen
        self._moments: list[float] = []  # at which a load began or ended
        self._loads: list[float] = []  # the seconds of load until each
        self._least_steps = 0
        self._timed_seconds = 0.0

    def timed(self, run: Run, whole: Timing, repeats: int = 1) -> Timing | None:
        """Of the steps that count. None if the run was only a start, and another must follow."""
        if not (self._is_on_gpu and WARM_UP_SECONDS):
            return whole
        has_had_time = self._loaded_seconds >= WARM_UP_SECONDS
        self._least_steps = self._least_steps or max(1, whole.num_steps // 2)
        timeline = run.timeline
        run.timeline = timeline._replace(not_before=max(timeline.not_before, self._add(run, whole)))
        timing = time_run(run)
        if timing is None or timing.num_steps < self._least_steps:
            # If runs in a row have not settled it, each must do so by itself.
            seconds = TIMED_SECONDS / repeats + WARM_UP_SECONDS * has_had_time
            longer = self._lengthen(1000 * seconds / whole.tpot_ms_mean)
            if longer > self.output_len or not has_had_time:
                self.output_len = max(longer, self.output_len)
                return None
            run.timeline, timing = timeline, whole
            run.caveats.append(EngineKind.RESTED_GPU())
        self._timed_seconds += timing.seconds
        return timing

    @property
    def wants_more(self) -> bool:
        is_short = self._timed_seconds < TIMED_SECONDS and bool(self._loads)
        return is_short and self._loaded_seconds < MAX_LOADED_SECONDS

    @property
    def _loaded_seconds(self) -> float:
        return self._loads[-1] if self._loads else 0.0

    def _add(self, run: Run, whole: Timing) -> float:
        """Notes the run's load, and returns when in it the card had settled."""
        times = np.unique(run.timeline.time)
        # Unless it prefills, the card has no work until the step that gives the first tokens.
        idle_ms = first_token_ms(run.timeline).max() - whole.step_ms_median
        began = 0.0 if run.prefilled_tokens else max(0.0, idle_ms / 1000)
        self._moments += [run.sent_at + began, run.sent_at + times[-1]]
        self._loads += [self._loaded_seconds, self._loaded_seconds + times[-1] - began]
        now, earlier = (
            np.interp(run.sent_at + times - ago, self._moments, self._loads)
            for ago in (0, WARM_UP_SECONDS)
        )
        settled = times[now - earlier >= STEADY_LOAD * WARM_UP_SECONDS]
        return float(settled[0]) if len(settled) else math.inf


def warm_run(backend: Backend, prompts: Sequence[list[int]], output_len: int) -> Run:
    """The first run of these prompts that counts, or that cannot be timed at all."""
    warm_up = WarmUp(backend.info.is_on_gpu, output_len)
    while True:
        run = backend.run(prompts, output_len)
        if (whole := time_run(run)) is None or warm_up.timed(run, whole):
            return run


def longer_output(backend: Backend, shape: BatchShape, wanted: float) -> int:
    """Few long runs leave the card less idle than many short ones, but their contexts grow."""
    most = shape.output_len + MAX_GROWTH * min(shape.prompt_lengths)
    return fitting_output(backend, shape, min(wanted, most))


def fitting_output(backend: Backend, shape: BatchShape, wanted: float) -> int:
    """As near to that many tokens as there is room for, and no fewer than the batch has."""
    growth = max(0, round(wanted - shape.output_len))
    return shape.output_len + largest_passing(
        lambda more: has_room_for(backend, shape, shape.output_len + more), growth
    )
