"""Steps an engine core in this process, as `vllm serve` does, and adds requests to it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar, cast

from vllm import SamplingParams
from vllm.inputs import tokens_input

from kvfill.core.vllm.own_engine import own_connector
from kvfill.core.vllm.own_requests import Task
from kvfill.core.vllm.passages import WRITING_TASK
from kvfill.errors import KVFillError
from kvfill.measure.backend import tail_params
from kvfill.measure.engines.compat import engine_core_of
from kvfill.measure.progress import OnProgress, Progress, ignore

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.request import Request

Value = TypeVar("Value")
# Steps in a row with requests waiting and none running, after which none ever will.
STALLED_STEPS = 100


class CoreLoop:
    def __init__(self, llm: LLMEngine) -> None:
        self._llm, self._serial = llm, itertools.count()
        self.core = engine_core_of(llm)
        self.scheduler: Scheduler = self.core.scheduler
        self.connector = own_connector(self.scheduler.connector)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.has_requests() or self.core.batch_queue)

    def add(
        self,
        prompt: list[int],
        output_len: int,
        tail: int | None = None,
        temperature: float = 0,
        **sampling: float,
    ) -> Request:
        name, room = (
            str(next(self._serial)),
            self._llm.vllm_config.model_config.max_model_len - len(prompt),
        )
        params = SamplingParams(
            max_tokens=min(output_len, room),
            temperature=temperature,
            ignore_eos=True,
            detokenize=False,
            extra_args=tail_params(tail) or None,
            **sampling,
        )
        request = self._llm.input_processor.process_inputs(
            name,
            # With a salt of its own, no request reads another's blocks from the prefix cache.
            tokens_input(prompt, cache_salt=name),
            params,
            supported_tasks=self._llm.get_supported_tasks(),
        )
        self._llm.engine_core.add_request(request)
        return self.scheduler.requests[name]

    def step(self) -> EngineCoreOutputs:
        return self._llm.engine_core.get_output()

    def steps(self) -> Iterator[EngineCoreOutputs]:
        stalled, seen = 0, None
        # Beyond the last token: a step that is still in flight holds blocks.
        while self.has_work:
            step = self.step()
            yield step
            # A request of the connector's own may begin and end in one step.
            is_new, seen = self.connector.requests.count != seen, self.connector.requests.count
            is_stuck = self.scheduler.get_num_unfinished_requests() and not self.scheduler.running
            stalled = stalled + 1 if is_stuck and not (step.outputs or is_new) else 0
            if stalled > STALLED_STEPS:
                raise KVFillError("the engine cannot admit a request: the KV cache is too small")

    def run_own(self, task: Task[Value], on_progress: OnProgress = ignore) -> Value:
        """A task of the connector's own requests."""
        self.connector.requests.start(task)
        self._finish_own(on_progress)
        return cast(Value, self.connector.requests.result)

    def finish_starter(self, on_progress: OnProgress) -> None:
        notices = [Progress("Making real KV for this engine, which is kept for its next start")]

        def show(progress: Progress) -> None:
            if notices and progress.message == WRITING_TASK:
                on_progress(notices.pop())
            on_progress(progress)

        self._finish_own(show)

    def _finish_own(self, on_progress: OnProgress) -> None:
        requests = self.connector.requests
        for _ in self.steps():
            if requests.is_busy:
                on_progress(Progress(*requests.progress))
