"""The part of the scheduler's connector that records: real prefills, one prompt at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import vllm
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group

import kvfill
from kvfill.core.recording.manifest import PageFile, RankLayers
from kvfill.core.recording.rotary import RotaryLayers
from kvfill.core.recording.rotary_fit import merged, probe_prompt
from kvfill.core.vllm.identity import revision
from kvfill.core.vllm.own_requests import OwnRequests, Task, on_workers
from kvfill.core.vllm.recording_worker import RecordingWorker

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Value = TypeVar("Value")


def find_connector(outermost: Any = None) -> Any:
    """kvfill's, by default in this worker. vLLM may have put it into a `MultiConnector`."""
    found = outermost or get_kv_transfer_group()
    if getattr(found, "is_kvfill", False):
        return found
    return next(filter(None, map(find_connector, getattr(found, "sub_connectors", ()))), None)


class RecordingScheduler:
    def __init__(self, requests: OwnRequests, vllm_config: VllmConfig) -> None:
        self.requests, self.config = requests, vllm_config
        self.is_saving = False  # whether the workers are to keep what the steps compute

    def on_workers(self, call: Callable[[RecordingWorker], Value]) -> list[Value]:
        return on_workers(
            self.requests.core.model_executor, lambda _: call(find_connector().recording_worker)
        )

    def source(self) -> dict[str, str | None]:
        model = self.config.model_config
        versions = {"vllm": vllm.__version__, "kvfill": kvfill.__version__}
        return {"model": model.model, "revision": revision(model), **versions}

    def prefill(
        self, staging: Path | None, ranks: Sequence[RankLayers], prompt: list[int]
    ) -> Task[list[PageFile]]:
        """Each rank's file, which is left in `staging`."""
        self.on_workers(lambda worker: worker.begin(staging, ranks, prompt))
        # A recurrent state must stop before the last token. Forcing that token as the output
        # matters to draft layers, whose KV at a position depends on the next token.
        params = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=prompt[-1:])
        self.is_saving = True
        yield from self.requests.generate("Recording", [(prompt[:-1], params)])
        self.is_saving = False
        return self.on_workers(lambda worker: worker.finish())

    def rotary_rules(
        self, staging: Path | None, ranks: Sequence[RankLayers]
    ) -> Task[list[RotaryLayers]]:
        model = self.config.model_config
        prompt = probe_prompt(ranks, model.get_vocab_size(), model.max_model_len)
        files = yield from self.prefill(staging, ranks, prompt)

        def fit(worker: Any) -> list[RotaryLayers]:
            ours: RecordingWorker = find_connector().recording_worker
            return ours.rotary_rules(worker, files[ours.rank], len(prompt))

        return merged(on_workers(self.requests.core.model_executor, fit))
