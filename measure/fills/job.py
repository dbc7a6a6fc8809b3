"""A recording, from its config to its result."""

from pathlib import Path

from kvfill.core.starter.openings import STARTER_PASSAGE_TOKENS, STARTER_PASSAGES
from kvfill.core.vllm.requirement import require
from kvfill.errors import KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.engines.features import CHECKED_KV
from kvfill.measure.engines.flags import FIT_TO_CACHE
from kvfill.measure.engines.job_flags import engine_flags_of, prompt_file_of
from kvfill.measure.engines.tokenizer import require_count, tokenize
from kvfill.measure.fills.config import RecordConfig, RecordResult
from kvfill.measure.progress import OnProgress, Progress


def run_record(config: RecordConfig, on_progress: OnProgress) -> RecordResult:
    file = prompt_file_of(config, config.count)

    from kvfill.core.recording.manifest import MAX_PROMPTS

    warnings = WarningCollector()
    flags = engine_flags_of(config, on_progress, records=True)
    require(CHECKED_KV)
    flags.args.enable_prefix_caching = False  # A cached block would never be computed.
    if file:
        prompts = tokenize(
            file,
            flags,
            config.context,
            config.count,
            0,
            lambda notice: on_progress(Progress(notice)),
        )
        require_count(prompts, config.count, file)
    elif (config.count or 0) > MAX_PROMPTS:
        raise KVFillError(f"a recording holds at most {MAX_PROMPTS} prompts")
    elif (config.context or 0) > (longest := flags.model_config.max_model_len):
        raise KVFillError(f"--context is over the model's length of {longest}")
    elif flags.args.max_model_len is None:
        flags.args.max_model_len = FIT_TO_CACHE

    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.core.vllm.passages import write_passages
    from kvfill.measure.engines.local.engine import running_engine
    from kvfill.measure.fills.exactness import ExactnessCheck, exactness_caveats, sample_of
    from kvfill.measure.fills.record import record_prompts
    from kvfill.plugins.discovery import PREFILL
    from kvfill.strategies.replay import Replay

    with (
        RecordingFolder(Path(config.out).expanduser()) as folder,
        running_engine(flags, PREFILL, warnings, on_progress) as engine,
    ):
        if not file:
            # Those that are there count, so a run that was cut short can be finished.
            prompts = folder.prompts()
            numbers = range(len(prompts), config.count or STARTER_PASSAGES)
            tokens = config.context or STARTER_PASSAGE_TOKENS
            model, requests = engine.config.model_config, engine.connector.requests
            prompts += engine.loop.run_own(
                write_passages(requests, model, numbers, tokens), on_progress
            )
        recorded = record_prompts(engine, folder, prompts, on_progress)
        folder.flush()
        on_progress(Progress("Checking a replay against a real prefill"))
        # The new files were hashed as they were written, and the others as they were kept.
        choice = {
            "name": Replay.name,
            "path": str(folder.folder),
            "on_miss": "prefill",
            "verify": False,
        }
        agrees = ExactnessCheck(engine, sample_of(prompts)).agrees(choice)
        result = RecordResult(recorded=recorded, total=len(folder), agrees_with_prefill=agrees)
        return result.with_caveats([*engine.caveats(), *exactness_caveats("The recording", agrees)])
