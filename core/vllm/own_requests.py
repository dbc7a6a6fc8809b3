"""Lets the connector in the scheduler run requests of its own, and call its workers."""

from __future__ import annotations

import secrets
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, cast

from kvfill.core.vllm import compat
from kvfill.errors import EngineError, KVFillError

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.v1.request import Request
    from vllm.v1.worker.worker_base import WorkerBase

FRONT_END_START_S = 5
Value = TypeVar("Value")
# It yields to let the engine step, each time with how far it is: its task, a count and a total.
Task: TypeAlias = Generator[tuple[str, int, int], None, Value]


@dataclass(frozen=True)
class Reply(Generic[Value]):
    """A worker's answer. vLLM would turn an error into text, and leave other ranks' unread."""

    value: Value | None = None
    error: KVFillError | None = None

    def result(self) -> Value:
        if self.error:
            raise self.error
        return cast(Value, self.value)


def on_workers(executor: Any, function: Callable[[WorkerBase], Value]) -> list[Value]:
    """The answers by rank."""

    def replied(worker: WorkerBase) -> Reply[Value]:
        try:
            return Reply(function(worker))
        except KVFillError as error:
            return Reply(error=error)
        except Exception as error:
            traceback.print_exc()
            return Reply(error=EngineError(f"a worker failed: {error or type(error).__name__}"))

    return [reply.result() for reply in executor.collective_rpc(replied)]


class OwnRequests:
    """Runs one task at a time, between the engine's steps. No front end hears of its requests."""

    def __init__(self, core: Any, scheduler: Any) -> None:
        self.core, self._scheduler = core, scheduler
        self.progress = "", 0, 0
        self.result: Any = None  # of the last task
        self._task: Task[Any] | None = None
        self._first_step_at: float | None = None
        # No client can guess it, and so take a request's name or read its cached blocks.
        self._prefix = f"kvfill-{secrets.token_hex(8)}-"
        self.count = 0  # of its requests so far

    @property
    def is_busy(self) -> bool:
        return self._task is not None

    def owns(self, request_id: str) -> bool:
        return request_id.startswith(self._prefix)

    def start(self, task: Task[Any]) -> None:
        """It begins after the engine's next step."""
        self._task, self._first_step_at = task, None
        self._stop_listening = compat.after_each_step(self._scheduler, self._advance)

    def generate(
        self, what: str, asked: Sequence[tuple[list[int], SamplingParams]]
    ) -> Task[list[list[int]]]:
        """Each prompt with its output."""
        requests: list[Request] = []
        for prompt, params in asked:
            self.count += 1
            requests.append(
                compat.add_own_request(self.core, f"{self._prefix}{self.count}", prompt, params)
            )
        total = sum(request.max_tokens for request in requests)
        while not all(request.is_finished() for request in requests):
            yield what, sum(request.num_output_tokens for request in requests), total
        for request in requests:
            if request.num_output_tokens < request.max_tokens:
                raise EngineError(f"the engine ended a request early: {request.status.name}")
        return [list(request.all_token_ids) for request in requests]

    def let_front_ends_start(self) -> Task[None]:
        """One waits for ever if the engine ends before it has answered its first calls."""
        while time.monotonic() < (self._first_step_at or 0) + FRONT_END_START_S:
            time.sleep(0.01)
            yield self.progress

    def _advance(self, outputs: dict[int, Any]) -> None:
        for client, each in list(outputs.items()):
            each.scheduler_stats = None  # Its counts are of our requests too.
            each.outputs = [output for output in each.outputs if not self.owns(output.request_id)]
            each.finished_requests = {
                n for n in each.finished_requests or () if not self.owns(n)
            } or None
            if not (each.outputs or each.finished_requests):
                del outputs[client]
        assert self._task is not None
        self._first_step_at = self._first_step_at or time.monotonic()
        try:
            self.progress = next(self._task)
        except StopIteration as done:
            self._task, self.result = None, done.value
            self._stop_listening()
