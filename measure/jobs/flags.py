"""The engine flags of a job."""

from kvfill.measure.backends.engine_args import EngineFlags
from kvfill.measure.config import (
    EngineConfig,
)
from kvfill.measure.progress import OnProgress, Progress


def engine_flags_of(config: EngineConfig, on_progress: OnProgress) -> EngineFlags:
    flags = EngineFlags(str(config.model) if config.model else None, config.engine_flags)
    if flags.left_out:
        names = ", ".join(flags.left_out)
        on_progress(Progress(f"Left out, as only a server's front end has a use for them: {names}"))
    return flags
