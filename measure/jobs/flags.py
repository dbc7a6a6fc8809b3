"""What a job reads before its engine starts."""

from pathlib import Path

from kvfill.measure.config import BenchConfig, EngineConfig, PromptsConfig, RecordConfig
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.prompts.files import PromptFile, read_prompt_file

FIT_TO_CACHE = -1  # vLLM's value for "the longest that the cache can hold"


def engine_flags_of(config: EngineConfig, on_progress: OnProgress) -> EngineFlags:
    model = str(config.model) if config.model else None
    records = isinstance(config, RecordConfig)
    flags = EngineFlags(model, config.engine_flags, isinstance(config, BenchConfig), records)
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


def set_sweep_defaults(flags: EngineFlags) -> None:
    if flags.args.enable_prefix_caching is None:
        flags.args.enable_prefix_caching = False
    if flags.args.max_model_len is None:
        flags.args.max_model_len = FIT_TO_CACHE
