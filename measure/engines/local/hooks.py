"""The one way to follow a worker through a run. A hook lives in the worker's process."""

from __future__ import annotations

import functools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kvfill.measure.engines.compat import APPLY_EXPERTS, replaced, uncompiled, without_cuda_graphs

if TYPE_CHECKING:
    import torch
    from vllm.v1.worker.worker_base import WorkerBase

ATTRIBUTE = "kvfill_hook"
Found = TypeVar("Found")


class Hook(ABC, Generic[Found]):
    def __init__(self) -> None:
        self.changes = ExitStack()  # Closing it undoes them.
        self.is_steady = False  # whether the whole batch decodes
        self.router_error: Exception | None = None

    @abstractmethod
    def install(self, worker: WorkerBase) -> None: ...

    @abstractmethod
    def found(self) -> Found:
        """Once its changes are undone."""

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the method, and then its arguments."""
        method = getattr(owner, name)
        self.changes.enter_context(replaced(owner, name, functools.partial(around, method)))

    def watch_experts(
        self,
        worker: WorkerBase,
        models: Iterable[torch.nn.Module],
        is_wanted: Callable[[], bool],
        see: Callable[[Any, torch.Tensor], None],
    ) -> None:
        """`see` gets a layer, and the experts that it chose for each token.

        vLLM's own capture of them does not work with every MoE kernel.
        """

        def routed(layer: Any, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if is_wanted() and not self.router_error:
                inputs = ("hidden_states", "router_logits", "input_ids")
                try:
                    see(layer, layer.router.select_experts(**{k: kwargs.get(k) for k in inputs})[1])
                except Exception as error:  # One that left here would end the engine.
                    traceback.print_exc()  # into its log
                    self.router_error = error
            return apply(*args, **kwargs)

        # A graph replays the experts' kernels without calling their layer.
        self.changes.enter_context(without_cuda_graphs())
        for model in models:
            # On a GPU that layer is a custom op, which compiled code still calls.
            if worker.device.type == "cpu":
                self.changes.enter_context(uncompiled(model))
            for layer in model.modules():
                if hasattr(layer, APPLY_EXPERTS):
                    self.wrap(layer, APPLY_EXPERTS, functools.partial(routed, layer))


def attach(worker: WorkerBase, make: Callable[[], Hook[Any]]) -> None:
    hook = make()
    with hook.changes:
        hook.install(worker)
        hook.changes = hook.changes.pop_all()
    setattr(worker, ATTRIBUTE, hook)


def set_steady(worker: WorkerBase, is_steady: bool) -> None:
    getattr(worker, ATTRIBUTE).is_steady = is_steady


def detach(worker: WorkerBase) -> Any:
    hook = vars(worker).pop(ATTRIBUTE)
    hook.changes.close()
    return hook.found()
