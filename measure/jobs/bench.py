"""A sweep, from its config to its result."""

from kvfill.log import WarningCollector
from kvfill.measure.config import (
    BenchConfig,
)
from kvfill.measure.jobs.flags import engine_flags_of
from kvfill.measure.progress import OnProgress
from kvfill.measure.results import (
    BenchProvenance,
    BenchResult,
)

FIT_TO_CACHE = -1  # vLLM's value for "the longest that the cache can hold"


def run_bench(config: BenchConfig, on_progress: OnProgress) -> BenchResult:
    from kvfill.measure.choices import check_choice

    warnings = WarningCollector()
    chosen = check_choice(config.strategy)
    flags = engine_flags_of(config, on_progress)
    if flags.args.enable_prefix_caching is None:
        flags.args.enable_prefix_caching = False
    if flags.args.max_model_len is None:
        flags.args.max_model_len = FIT_TO_CACHE

    from kvfill.measure.backends.in_process import running_engine
    from kvfill.measure.backends.provenance import provenance_of
    from kvfill.measure.sweep import Sweep
    from kvfill.measure.workload import Workload

    with running_engine(flags, config.strategy, warnings, on_progress) as engine:
        provenance = BenchProvenance(
            **provenance_of(engine, flags).model_dump(),
            strategy=chosen.description,
            output_len=config.output_len,
            repeats=config.repeats,
            precision=config.precision,
            max_tpot_ms=config.max_tpot_ms,
            percentile=config.percentile,
        )
        workload = Workload(engine.info, config.output_len, chosen.may_prefill, chosen.recording)
        return Sweep(engine, workload, config, provenance, on_progress).run()
