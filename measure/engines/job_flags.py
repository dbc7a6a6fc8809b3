"""What a job reads before its engine starts."""

from pathlib import Path

from kvfill.core.vllm.requirement import untested_notice
from kvfill.errors import KVFillError
from kvfill.measure.config import DeploymentConfig, EngineConfig, PromptsConfig
from kvfill.measure.config_types import StrategyChoice
from kvfill.measure.engines.caveats import EngineKind
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.recipe_connector import strategy_of
from kvfill.measure.inputs.files import PromptFile, read_prompt_file
from kvfill.measure.progress import OnProgress, Progress


def engine_flags_of(
    config: EngineConfig, on_progress: OnProgress, is_served: bool = False, records: bool = False
) -> EngineFlags:
    model = str(config.model) if config.model else None
    can_serve = isinstance(config, DeploymentConfig)
    if notice := untested_notice():
        on_progress(Progress(notice, caveat=EngineKind.UNTESTED_VLLM(notice=notice)))
    flags = EngineFlags(model, config.engine_flags, can_serve, records, is_served, config.overrides)
    if records and flags.num_ranks > 1:
        on_progress(Progress("Recording on one data-parallel rank: its KV suits them all."))
    if flags.left_out:
        names = ", ".join(flags.left_out)
        on_progress(Progress(f"Left out, as only a server's front end has a use for them: {names}"))
    if flags.replaced_transfer is not None:
        name = flags.replaced_transfer["kv_connector"] or "of --kv-transfer-config"
        on_progress(Progress(f"The connector {name} is replaced with the one that kvfill runs."))
    return flags


def strategy_in(flags: EngineFlags, on_progress: OnProgress) -> StrategyChoice | None:
    """The strategy of a --kv-transfer-config that names kvfill's own connector."""
    try:
        choice = strategy_of(flags.replaced_transfer or {}, flags.traits)
    except KVFillError as error:
        raise KVFillError(f"--kv-transfer-config: {error}") from error
    if choice is not None:
        on_progress(Progress("The strategy is that of --kv-transfer-config; --strategy overrides."))
    return choice


def prompt_file_of(config: PromptsConfig, count: int | None) -> PromptFile | None:
    if config.prompts is None:
        return None
    file = read_prompt_file(Path(config.prompts), config, count)
    file.require_text()
    return file
