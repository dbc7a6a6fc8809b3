"""The one place where engine tests reach into how kvfill drives an engine."""

from contextlib import contextmanager
from pathlib import Path

from kvfill.core.recording.folder import RecordingFolder
from kvfill.log import WarningCollector
from kvfill.measure.backends.engine_args import EngineFlags
from kvfill.measure.backends.in_process import InProcessEngine
from kvfill.measure.backends.recording import record_prompts
from kvfill.measure.progress import ignore


class Driver:
    def __init__(self, engine):
        self._engine = engine
        self.config = engine.config

    def record(self, prompts, path):
        """Record as `kvfill record` does, and return the strategy that replays it."""
        self._engine.set_strategy("prefill")
        with RecordingFolder(Path(path)) as folder:
            record_prompts(self._engine, folder, prompts, ignore)
        return {"name": "replay", "path": str(path)}

    def run(self, strategy, prompts, output_len=8):
        """One batch on a wiped cache.

        The result has `token_ids`, `prefilled_tokens`, `fidelities`, `preemptions` and `counts`.
        """
        self._engine.set_strategy(strategy)
        self._engine.wipe_cache()
        run = self._engine.run(prompts, output_len)
        if run.drafts:
            run.counts["drafted"] = sum(step.drafted for step in run.drafts)
            run.counts["accepted"] = sum(step.accepted for step in run.drafts)
        return run

    def on_workers(self, function, *args):
        return self._engine.on_workers(function, *args)


@contextmanager
def started(model, flags):
    engine = InProcessEngine(EngineFlags(str(model), flags), "prefill", WarningCollector(), ignore)
    try:
        yield Driver(engine)
    finally:
        engine.shutdown()
