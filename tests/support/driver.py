"""The one place where engine tests reach into how kvfill drives an engine."""

import sys
from contextlib import contextmanager
from pathlib import Path

from kvfill.cli.console import Screen
from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.vllm.offline import OfflineConnector
from kvfill.measure.backends.engine_args import EngineFlags
from kvfill.measure.backends.in_process import Engine
from kvfill.measure.recording import record_prompts
from kvfill.measure.timing import run_batch


class Driver:
    def __init__(self, engine):
        self._engine = engine
        self.config = engine.config

    def record(self, prompts, path):
        """Record as `kvfill record` does, and return the strategy that replays it."""
        self._engine.use("prefill")
        with RecordingFolder(Path(path)) as folder:
            record_prompts(self._engine, folder, prompts, Screen(sys.stderr, None))
        return {"name": "replay", "path": str(path)}

    def run(self, strategy, prompts, output_len=8):
        """One batch on a wiped cache.

        The result has `token_ids`, `prefilled_tokens`, `fidelities`, `preemptions` and `counts`.
        """
        self._engine.use(strategy)
        self._engine.on_connectors(OfflineConnector.wipe_cache)
        return run_batch(self._engine, prompts, output_len)

    def on_workers(self, function, *args):
        return self._engine.on_workers(function, *args)


@contextmanager
def started(model, flags):
    engine = Engine(EngineFlags(str(model), flags), "prefill")
    try:
        yield Driver(engine)
    finally:
        engine.shutdown()
