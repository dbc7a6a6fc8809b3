"""A recording, from its config to its result."""

from pathlib import Path

from kvfill.log import WarningCollector
from kvfill.measure.config import (
    RecordConfig,
)
from kvfill.measure.jobs.flags import engine_flags_of
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.prompts.files import read_prompt_file
from kvfill.measure.prompts.tokenize import require_count, tokenize
from kvfill.measure.results import (
    RecordResult,
)


def run_record(config: RecordConfig, on_progress: OnProgress) -> RecordResult:
    file = read_prompt_file(Path(config.prompts), config, config.count)
    file.require_text()
    warnings = WarningCollector()
    flags = engine_flags_of(config, on_progress)
    flags.args.enable_prefix_caching = False  # A cached block would never be computed.
    prompts = tokenize(
        file, flags, config.context, config.count, 0, lambda notice: on_progress(Progress(notice))
    )
    require_count(prompts, config.count, file)

    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.measure import caveats
    from kvfill.measure.backends.exactness import ExactnessCheck, sample_of
    from kvfill.measure.backends.in_process import running_engine
    from kvfill.measure.backends.recording import record_prompts
    from kvfill.plugins.discovery import PREFILL
    from kvfill.strategies.replay import Replay

    with (
        RecordingFolder(Path(config.out).expanduser()) as folder,
        running_engine(flags, PREFILL, warnings, on_progress) as engine,
    ):
        recorded = record_prompts(engine, folder, prompts, on_progress)
        folder.flush()
        on_progress(Progress("Checking a replay against a real prefill"))
        # The new files were hashed as they were written, and the others as they were kept.
        choice = {"name": Replay.name, "path": str(folder.folder), "verify": False}
        agrees = ExactnessCheck(engine, sample_of(prompts)).agrees(choice)
        warnings_found = [*engine.warnings(), *caveats.of_exactness("The recording", agrees)]
        return RecordResult(
            recorded=recorded,
            total=len(folder),
            agrees_with_prefill=agrees,
            warnings=warnings_found,
        )
