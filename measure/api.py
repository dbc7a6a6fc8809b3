"""The public calls. One that needs an engine runs it in a process of its own, and outlives it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvfill.errors import EngineError, KVFillError
from kvfill.measure.commands import comparing, files_of, load_upgraded
from kvfill.measure.comparison.config import CompareConfig
from kvfill.measure.comparison.job import run_compare
from kvfill.measure.comparison.result import CompareResult
from kvfill.measure.configurations.named import named_configs
from kvfill.measure.configurations.turns import in_starts, in_turns
from kvfill.measure.engines.process.isolation import run_isolated
from kvfill.measure.fills.config import RecordConfig, RecordResult
from kvfill.measure.fills.job import run_record
from kvfill.measure.progress import OnProgress, Progress, ignore, saving
from kvfill.measure.results.difference import DiffResult
from kvfill.measure.results.ranking import Ranking
from kvfill.measure.sizing.config import SizeConfig
from kvfill.measure.sizing.job import run_size
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sweep.config import BenchConfig
from kvfill.measure.sweep.explaining import awaits_explaining, cut_short
from kvfill.measure.sweep.job import run_bench
from kvfill.measure.sweep.result import BenchResult


def bench(config: BenchConfig, progress: OnProgress | None = None) -> BenchResult:
    """Measure decode speed at each context and batch."""
    return in_starts(_bench_once, config, progress or ignore)


def size(config: SizeConfig, progress: OnProgress | None = None) -> SizeResult:
    """Find how many replicas hold a trace."""
    return in_starts(_size_once, config, progress or ignore)


def rank(
    config: BenchConfig | SizeConfig,
    vary: Mapping[str, Sequence[object]] | None = None,
    configs: str | Path | Mapping[str, object] | None = None,
    progress: OnProgress | None = None,
) -> Ranking:
    """Measure each configuration that `vary` and `configs` make of this one, into its `out`."""
    named = named_configs(config, vary or {}, configs)
    measure = _bench_once if isinstance(config, BenchConfig) else _size_once
    return in_turns(measure, config, named, progress or ignore)


def compare(config: CompareConfig, progress: OnProgress | None = None) -> CompareResult:
    """Measure how far each strategy is from a real prefill."""
    with files_of(config) as files:
        return run_isolated(run_compare, config, saving(files, progress or ignore))


def record(config: RecordConfig, progress: OnProgress | None = None) -> RecordResult:
    """Run real prefills, and save their KV for the replay strategy."""
    return run_isolated(run_record, config, progress or ignore)


def diff(
    before: str | Path | BenchResult | SizeResult,
    after: str | Path | BenchResult | SizeResult,
    fail_over: float | None = None,
) -> DiffResult:
    """With `fail_over`, a percentage, it has `failed` or `passed`, or `Undecided` is raised."""
    if fail_over is not None and not 0 <= fail_over < math.inf:
        raise KVFillError(f"the limit must be a percentage of 0 or more, not {fail_over}")
    a, b = load_upgraded(before), load_upgraded(after)
    comparing(a, b).require_alike({"A": a, "B": b})
    return comparing(a, b).diff(a, b, fail_over)


def _size_once(config: SizeConfig, on_progress: OnProgress) -> SizeResult:
    return run_isolated(run_size, config, on_progress)


def _bench_once(config: BenchConfig, on_progress: OnProgress) -> BenchResult:
    timed = None

    def listen(progress: Progress) -> None:
        nonlocal timed
        timed = progress.result or timed
        on_progress(progress)

    try:
        return run_isolated(run_bench, config, listen)
    except EngineError as error:
        if not (config.explain and isinstance(timed, BenchResult) and awaits_explaining(timed)):
            raise
        # A profiler can take the whole process down.
        result = cut_short(timed, str(error))
        on_progress(Progress("Measured", len(result.points), len(result.points), result))
        return result
