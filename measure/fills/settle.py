"""Turns `real` and `auto` into a strategy of the connector."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvfill.core.recording.convert import Conversion
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.reader import Recording
from kvfill.errors import EngineError
from kvfill.log import WarningCollector, logger
from kvfill.measure.config import AUTO, REAL, BenchConfig, EngineConfig, StrategyChoice
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.fills.choice import RealOptions, check_choice, real_options, stitching_of
from kvfill.measure.jobs.flags import set_sweep_defaults
from kvfill.measure.process.isolation import run_isolated
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.models import Result
from kvfill.plugins.discovery import PREFILL
from kvfill.strategies.random import Random

if TYPE_CHECKING:
    from collections.abc import Callable

    from kvfill.measure.engines.local.engine import InProcessEngine

# The batch that a search is taken to reach, for sizing a starter recording.
SEARCHED_BATCH = 256


class Settled(NamedTuple):
    choice: StrategyChoice
    reason: str | None = None  # which was chosen and why, unless the user named it


class ReplicaConfig(EngineConfig):
    """One engine, to record for a data-parallel server with these flags."""

    options: RealOptions
    largest_batch: int
    over_all_devices: bool


class Starter(Result):
    folder: Path


def settle_on_engine(
    config: BenchConfig, engine: InProcessEngine, flags: EngineFlags, on_progress: OnProgress
) -> Settled:
    from kvfill.measure.fills.starter import cached_starter

    def make(options: RealOptions) -> Path:
        return cached_starter(engine, flags, options, _largest_batch(config), on_progress)

    settled = _settle(config.strategy, flags, engine.info.num_speculative_tokens > 0, make)
    if settled.reason:
        engine.set_strategy(settled.choice)
    return settled


def settle_for_server(config: BenchConfig, flags: EngineFlags, on_progress: OnProgress) -> Settled:
    """For a data-parallel server that is yet to start. An engine of its own makes the recording."""

    def make(options: RealOptions) -> Path:
        replica = ReplicaConfig(
            **config.model_dump(include=set(EngineConfig.model_fields)),
            options=options,
            largest_batch=_largest_batch(config),
            over_all_devices=False,
        )
        try:
            folder = run_isolated(_record_on_replica, replica, on_progress).folder
        except EngineError as error:
            if not flags.model_config.is_moe:
                raise
            # Its experts are spread over all the ranks, so one rank's devices may not hold them.
            on_progress(Progress(f"On one rank's devices {error}. Trying all of them."))
            replica = replica.model_copy(update={"over_all_devices": True})
            folder = run_isolated(_record_on_replica, replica, on_progress).folder
        choice = json.dumps(stitching_of(folder))
        on_progress(Progress(f"To skip that engine next time, give --strategy '{choice}'"))
        return folder

    return _settle(config.strategy, flags, flags.speculates, make)


def _settle(
    choice: StrategyChoice,
    flags: EngineFlags,
    speculates: bool,
    make_starter: Callable[[RealOptions], Path],
) -> Settled:
    if options := real_options(choice):
        return Settled(stitching_of(make_starter(options)), f"{REAL}, as asked")
    if (options := real_options(choice, AUTO)) is None:
        why = flags.why_values_matter(speculates=False)  # Each point's acceptance has its own say.
        if why and check_choice(choice).is_synthetic and not flags.has_dummy_weights:
            logger.warning(
                "a synthetic fill can measure this model wrong, because %s. Use --strategy real.",
                why,
            )
        return Settled(choice)
    if not (why := flags.why_values_matter(speculates)):
        why = (
            "without experts, sparse attention or speculation, speed does not depend on the values"
        )
    elif flags.has_dummy_weights:
        why = "with dummy weights no KV is real"
    else:
        try:
            return Settled(stitching_of(make_starter(options)), f"{REAL}, because {why}")
        except (RecordingError, EngineError, OSError) as error:
            logger.warning("real KV could not be made, though %s: %s.", why, error)
            why = "real KV could not be made"
    return Settled(Random.name, f"{Random.name}, because {why}")


def _largest_batch(config: BenchConfig) -> int:
    return max(*config.batches, SEARCHED_BATCH if config.max_tpot_ms else 0)


def _record_on_replica(config: ReplicaConfig, on_progress: OnProgress) -> Starter:
    model = str(config.model) if config.model else None
    flags = EngineFlags(model, config.engine_flags, one_rank=True)
    set_sweep_defaults(flags)
    size = flags.args.tensor_parallel_size
    if config.over_all_devices:
        flags.args.tensor_parallel_size *= flags.num_ranks

    from kvfill.measure.engines.local.engine import running_engine
    from kvfill.measure.fills.starter import cached_starter

    with running_engine(flags, PREFILL, WarningCollector(), on_progress) as engine:
        folder = cached_starter(engine, flags, config.options, config.largest_batch, on_progress)
    if config.over_all_devices:
        wide, folder = folder, folder.with_suffix(f".tp{size}")
        Conversion(Recording(wide), size, None).write(folder)
    return Starter(folder=folder)
