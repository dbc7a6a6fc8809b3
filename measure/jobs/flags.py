"""What a job reads before its engine starts."""

from pathlib import Path

from kvfill.measure.config import DeploymentConfig, EngineConfig, PromptsConfig, RecordConfig
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.prompts.files import PromptFile, read_prompt_file


def engine_flags_of(
    config: EngineConfig, on_progress: OnProgress, is_served: bool = False
) -> EngineFlags:
    model = str(config.model) if config.model else None
    records = isinstance(config, RecordConfig)
    can_serve = isinstance(config, DeploymentConfig)
    flags = EngineFlags(model, config.engine_flags, can_serve, records, is_served)
    if records and flags.num_ranks > 1:
        on_progress(Progress("Recording on one data-parallel rank: its KV suits them all."))
    if flags.left_out:
        names = ", ".join(flags.left_out)
        on_progress(Progress(f"Left out, as only a server's front end has a use for them: {names}"))
    return flags


def prompt_file_of(config: PromptsConfig, count: int | None) -> PromptFile | None:
    if config.prompts is None:
        return None
    file = read_prompt_file(Path(config.prompts), config, count)
    file.require_text()
    return file
