"""The engine flags of a job."""

from kvfill.measure.backends.engine_args import EngineFlags
from kvfill.measure.config import BenchConfig, EngineConfig
from kvfill.measure.progress import OnProgress, Progress


def engine_flags_of(config: EngineConfig, on_progress: OnProgress) -> EngineFlags:
    model = str(config.model) if config.model else None
    flags = EngineFlags(model, config.engine_flags, can_serve=isinstance(config, BenchConfig))
    if flags.left_out:
        names = ", ".join(flags.left_out)
        on_progress(Progress(f"Left out, as only a server's front end has a use for them: {names}"))
    return flags
