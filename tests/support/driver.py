"""The one place where engine tests reach into how kvfill drives an engine."""

from contextlib import contextmanager
from pathlib import Path

from kvfill.core.recording.folder import RecordingFolder
from kvfill.log import WarningCollector
from kvfill.measure.engines import compat
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.local import hooks
from kvfill.measure.engines.local.engine import InProcessEngine
from kvfill.measure.engines.local.step_timer import StepTimer
from kvfill.measure.fills.record import record_prompts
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

    def run(self, strategy, prompts, output_len=8, tail=None):
        """One batch on a wiped cache.

        The result has `token_ids`, `prefilled_tokens`, `fidelities`, `preemptions` and `counts`.
        """
        self._engine.set_strategy(strategy)
        self._engine.wipe_cache()
        self._engine.uncached_prompt_tokens = tail
        run = self._engine.run(prompts, output_len)
        if run.drafts:
            run.counts["drafted"] = sum(step.drafted for step in run.drafts)
            run.counts["accepted"] = sum(step.accepted for step in run.drafts)
        return run

    def blocks_after(self, strategy, prompt, columns):
        """These of the prompt's blocks in each layer, from the engine's own tables and tensors."""
        scheduler, found = self._engine.scheduler, {}

        def read(steady):
            for request in scheduler.running * steady:
                tables = scheduler.kv_cache_manager.get_block_ids(request.request_id)
                for group, table in zip(
                    scheduler.kv_cache_config.kv_cache_groups, tables, strict=True
                ):
                    blocks = [table[column] for column in columns]
                    found.update(self.on_workers(_read_blocks, group.layer_names, blocks)[0])

        self._engine.set_strategy(strategy)
        self._engine.wipe_cache()
        with compat.replaced(hooks, "set_steady", lambda worker, steady: read(steady)):
            self._engine.run_hooked([prompt], 6, lambda: StepTimer())
        return found

    def on_workers(self, function, *args):
        return self._engine.on_workers(function, *args)


def _read_blocks(worker, names, blocks):
    layers = worker.vllm_config.compilation_config.static_forward_context
    caches = {name: layers[name].kv_cache for name in names}
    count = worker.vllm_config.cache_config.num_gpu_blocks
    return {
        name: cache.unflatten(0, (count, -1))[blocks].float().cpu()
        for name, cache in caches.items()
    }


@contextmanager
def started(model, flags):
    engine = InProcessEngine(EngineFlags(str(model), flags), "prefill", WarningCollector(), ignore)
    try:
        yield Driver(engine)
    finally:
        engine.shutdown()
