"""Explains a point by running its batch again, untimed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from vllm.v1.worker.worker_base import WorkerBase

from kvfill.core.vllm.own_engine import own_connector
from kvfill.measure.backend import BatchShape
from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.local.engine import InProcessEngine
from kvfill.measure.explain import watch
from kvfill.measure.explain.bandwidth import read_gb_per_s
from kvfill.measure.explain.caveats import ExplanationKind
from kvfill.measure.explain.inventory import Inventory, draft_passes, inventory_of
from kvfill.measure.explain.result import Explanation, Part, TimedPoint
from kvfill.measure.explain.step import Step, Uncountable, reason
from kvfill.measure.inputs.lengths import Mix
from kvfill.measure.inputs.workload import Workload, has_room_for

STEPS = 20  # that are watched, warm-up included
BARE_STEPS = 10  # that follow them, to show what the profiler adds
# How far the parts may be from the step, and the rate above the limit, without a caveat.
TOLERANCE = 0.1
MUCH_OTHER = 0.2


class Bytes(NamedTuple):
    """Of one device."""

    weights: int | None
    kv: int | None
    caveats: list[Caveat]

    @property
    def known(self) -> int:
        return (self.weights or 0) + (self.kv or 0)


class Explainer:
    def __init__(self, engine: InProcessEngine, workload: Workload) -> None:
        self._engine, self._workload = engine, workload
        self._fatal: str | None = None  # what left the engine unfit for another run

    def __call__(
        self, point: TimedPoint, mix: Mix, output_len: int
    ) -> tuple[Explanation | None, list[Caveat]]:
        """`output_len` is that of the timed runs. Whatever goes wrong becomes a caveat."""
        if self._fatal:
            return None, [ExplanationKind.NOT_EXPLAINED(why=self._fatal)]
        try:
            return self._explain(point, mix, output_len)
        except Exception as error:
            why = reason(error)
            self._fatal = why if self._engine.loop.has_work else None
            return None, [ExplanationKind.NOT_EXPLAINED(why=why)]

    def _explain(
        self, point: TimedPoint, mix: Mix, output_len: int
    ) -> tuple[Explanation, list[Caveat]]:
        """Of several devices, it is of the one that moves the most bytes."""
        inventories = self._inventories
        profiled = counted = self._watched(point, mix, output_len, counts_experts=False)
        if any(each.has_experts for each in inventories):
            counted = self._watched(point, mix, output_len, counts_experts=True)
        # The timed steps lie evenly about the middle of the output.
        lengths = [length + output_len // 2 for length in mix.lengths(point.batch)]
        devices = [self._bytes(*each, lengths) for each in zip(inventories, counted, strict=True)]
        rank = max(range(len(devices)), key=lambda rank: devices[rank].known)
        # Unless a figure is known of every device, the one that moves the most is not.
        caveats = list({each.kind: each for device in devices for each in device.caveats}.values())
        weights = None if any(each.weights is None for each in devices) else devices[rank].weights
        kv = None if any(each.kv is None for each in devices) else devices[rank].kv
        rate = (
            None if weights is None or kv is None else (weights + kv) / point.step_ms_median / 1e6
        )
        peak = self._peaks[rank]
        explanation = Explanation(
            weight_bytes=weights,
            kv_bytes=kv,
            achieved_gb_per_s=rate,
            peak_gb_per_s=None if isinstance(peak, str) else peak,
            parts_ms=profiled[rank].parts_ms,
        )
        if isinstance(peak, str):
            caveats.append(ExplanationKind.PEAK_UNKNOWN(why=peak))
        return explanation, [*caveats, *_doubts(explanation, profiled[rank], point)]

    def _bytes(self, inventory: Inventory, seen: watch.Seen, lengths: Sequence[int]) -> Bytes:
        tokens = seen.tokens / len(lengths)
        passes = draft_passes(self._engine.config.speculative_config, tokens)
        step, caveats = Step(lengths, tokens, seen.microbatches, passes), []

        def weight_bytes(step: Step) -> float:
            if seen.why_no_experts:
                raise Uncountable(seen.why_no_experts)
            return inventory.weight_bytes(step) + seen.expert_bytes

        def counted(count: Callable[[Step], float], unknown: ExplanationKind) -> int | None:
            try:
                return round(count(step))
            except Uncountable as why:
                caveats.append(unknown(why=why))
                return None

        weights = counted(weight_bytes, ExplanationKind.WEIGHT_BYTES_UNKNOWN)
        return Bytes(
            weights, counted(inventory.kv_bytes, ExplanationKind.KV_BYTES_UNKNOWN), caveats
        )

    def _watched(
        self, point: TimedPoint, mix: Mix, output_len: int, counts_experts: bool
    ) -> list[watch.Seen]:
        """Counting experts turns CUDA graphs off, so it has a run of its own.

        It watches the middle of the timed steps: at first, contexts are shorter than is typical,
        and random last tokens choose other experts than the model's own do.
        """
        skipped = max(0, (point.steps_per_run - STEPS) // 2)
        engine, shape = self._engine, self._workload.shape_of(mix, point.batch)
        _, seen = engine.run_hooked(
            self._workload.prompts(mix, point.batch, 0),
            self._output_len(shape, skipped + STEPS + BARE_STEPS, output_len),
            functools.partial(watch.Watch, range(skipped, skipped + STEPS), counts_experts),
        )
        if None in seen:
            raise Uncountable("the whole batch decoded together too briefly, with no room for more")
        return [each for each in seen if each]

    def _output_len(self, shape: BatchShape, steps: int, timed_output_len: int) -> int:
        """Enough for `steps` even if every draft is accepted, as far as that fits."""
        info = self._engine.info
        head_start = shape.output_len - self._workload.output_len
        wanted = head_start + steps * (1 + info.num_speculative_tokens)
        return (
            wanted if has_room_for(self._engine, shape, wanted) else min(wanted, timed_output_len)
        )

    @cached_property
    def _inventories(self) -> list[Inventory]:
        return self._engine.on_workers(inventory_of)

    @cached_property
    def _peaks(self) -> list[float | str]:
        """All workers read at once, as in a step: on a CPU they share one memory."""
        return self._engine.on_workers(_peak_or_why_not)


def _peak_or_why_not(worker: WorkerBase) -> float | str:
    try:
        return read_gb_per_s(own_connector().cache_views(), worker.device)
    except Exception as error:  # Above all, there may be no memory left.
        return reason(error)


def _doubts(explanation: Explanation, profiled: watch.Seen, point: TimedPoint) -> Iterator[Caveat]:
    total, step = sum(explanation.parts_ms.values()), point.step_ms_median
    if profiled.why_no_parts:
        yield ExplanationKind.PARTS_UNKNOWN(why=profiled.why_no_parts)
    else:
        if abs(total / step - 1) > TOLERANCE:
            yield ExplanationKind.PARTS_DIFFER_FROM_STEP(parts=total, step=step)
        if (share := explanation.parts_ms[Part.OTHER] / total) > MUCH_OTHER:
            yield ExplanationKind.MUCH_UNRECOGNISED(share=share)
    rate, peak = explanation.achieved_gb_per_s, explanation.peak_gb_per_s
    if rate and peak and rate > (1 + TOLERANCE) * peak:
        yield ExplanationKind.ABOVE_THE_PEAK()
