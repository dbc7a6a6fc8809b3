"""Turns `real` and `auto` into a strategy of the connector."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kvfill.core.recording.convert import Conversion
from kvfill.core.recording.reader import RecordingReader
from kvfill.errors import EngineError, KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.config import REAL, EngineConfig
from kvfill.measure.engines.flags import EngineFlags, cause_of
from kvfill.measure.engines.process.isolation import run_isolated
from kvfill.measure.fills.caveats import FillKind
from kvfill.measure.fills.choice import Real, RealOptions, fill_of, stitching_of
from kvfill.measure.fills.fill import Fill
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.models import Result
from kvfill.plugins.discovery import PREFILL
from kvfill.strategies.random import Random

if TYPE_CHECKING:
    from collections.abc import Callable


class ReplicaConfig(EngineConfig):
    """One engine, to record for a server with these flags."""

    options: RealOptions
    largest_batch: int
    over_all_devices: bool = False


class Starter(Result):
    folder: Path


def fill_for(
    wanted: Fill | Real, flags: EngineFlags, make_starter: Callable[[RealOptions], Path]
) -> Fill:
    if isinstance(wanted, Fill):
        why = flags.why_values_matter(speculates=False)  # Each point's acceptance has its own say.
        if why and wanted.is_synthetic and not flags.has_dummy_weights:
            FillKind.SYNTHETIC_FILL.warn(why=why, remedy="Use --strategy real.")
        return wanted

    why_not = why_no_real_kv(wanted, flags)
    if why_not:
        return _random(why_not)
    with making_real_kv():
        stitching = fill_of(stitching_of(make_starter(wanted.options)))
    why = f"because {flags.why_values_matter(flags.speculates)}"
    return replace(
        stitching, reason=f"{REAL}, {why if wanted.only_if_values_matter else 'as asked'}"
    )


def why_no_real_kv(wanted: Real, flags: EngineFlags) -> str | None:
    """Why `auto` has no use for it."""
    if not wanted.only_if_values_matter:
        return None
    if not flags.why_values_matter(flags.speculates):
        return (
            "without experts, sparse attention or speculation, random values decode about as fast "
            "as real ones"
        )
    return "with dummy weights no KV is real" if flags.has_dummy_weights else None


@contextmanager
def making_real_kv() -> Iterator[None]:
    """Other values in its place would time the model wrongly, so a failure ends the command."""
    try:
        yield
    except Exception as error:
        kind = KVFillError if isinstance(error, KVFillError | OSError) else EngineError
        raise (EngineError if isinstance(error, EngineError) else kind)(
            f"real KV could not be made: {cause_of(error).rstrip('.')}. With --strategy random "
            "none is needed, but the model may then decode quicker than on real traffic"
        ) from error


def _random(why: str) -> Fill:
    return replace(fill_of(Random.name), reason=f"{Random.name}, because {why}")


def starter_for_server(
    replica: ReplicaConfig, has_spread_experts: bool, on_progress: OnProgress
) -> Path:
    """For a server that is yet to start. An engine of its own makes the recording."""
    try:
        folder = run_isolated(_record_on_replica, replica, on_progress).folder
    except EngineError as error:
        if not has_spread_experts:
            raise
        # Its experts are spread over all the ranks, so one rank's devices may not hold them.
        on_progress(Progress(f"On one rank's devices {error}. Trying all of them."))
        replica = replica.model_copy(update={"over_all_devices": True})
        folder = run_isolated(_record_on_replica, replica, on_progress).folder
    choice = json.dumps(stitching_of(folder))
    on_progress(Progress(f"To skip that engine next time, give --strategy '{choice}'"))
    return folder


def _record_on_replica(config: ReplicaConfig, on_progress: OnProgress) -> Starter:
    model = str(config.model) if config.model else None
    flags = EngineFlags(model, config.engine_flags, one_rank=True, overrides=config.overrides)
    flags.set_sweep_defaults()
    size = flags.args.tensor_parallel_size
    if config.over_all_devices:
        flags.args.tensor_parallel_size *= flags.num_ranks

    from kvfill.measure.engines.local.engine import running_engine
    from kvfill.measure.fills.starter import cached_starter, is_whole

    with running_engine(flags, PREFILL, WarningCollector(), on_progress) as engine:
        folder = cached_starter(engine, flags, config.options, config.largest_batch, on_progress)
    if config.over_all_devices:
        wide, folder = RecordingReader(folder), folder.with_suffix(f".tp{size}")
        if not is_whole(folder, len(wide.manifest.prompts)):  # The cache may be read-only.
            Conversion(wide, size, None).write(folder)
    return Starter(folder=folder)
