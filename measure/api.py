"""The public calls. One that needs an engine runs it in a process of its own, and outlives it."""

import math
from pathlib import Path

from kvfill.errors import EngineError, KVFillError
from kvfill.measure.comparison.job import run_compare
from kvfill.measure.config import BenchConfig, CompareConfig, RecordConfig, SizeConfig
from kvfill.measure.engines.process.isolation import run_isolated
from kvfill.measure.fills.job import run_record
from kvfill.measure.progress import OnProgress, Progress, ignore
from kvfill.measure.results.load import load_comparable
from kvfill.measure.results.models import BenchResult, CompareResult, DiffResult, RecordResult
from kvfill.measure.results.saving import ResultFiles
from kvfill.measure.sizing.diff import diff_sizings
from kvfill.measure.sizing.job import run_size
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sweep.diff import diff as diff_sweeps
from kvfill.measure.sweep.explaining import awaits_explaining, cut_short
from kvfill.measure.sweep.job import run_bench


def bench(config: BenchConfig, progress: OnProgress | None = None) -> BenchResult:
    """Measure decode speed at each context and batch."""
    with ResultFiles(config) as files:
        on_progress = files.saving(progress or ignore)
        try:
            return run_isolated(run_bench, config, on_progress)
        except EngineError as error:
            timed = files.result
            if not (config.explain and isinstance(timed, BenchResult) and awaits_explaining(timed)):
                raise
            # A profiler can take the whole process down.
            result = cut_short(timed, str(error))
            on_progress(Progress("Measured", len(result.points), len(result.points), result))
            return result


def size(config: SizeConfig, progress: OnProgress | None = None) -> SizeResult:
    """Find how many replicas hold a trace's busiest window."""
    with ResultFiles(config) as files:
        return run_isolated(run_size, config, files.saving(progress or ignore))


def compare(config: CompareConfig, progress: OnProgress | None = None) -> CompareResult:
    """Measure how far each strategy is from a real prefill."""
    with ResultFiles(config) as files:
        return run_isolated(run_compare, config, files.saving(progress or ignore))


def record(config: RecordConfig, progress: OnProgress | None = None) -> RecordResult:
    """Run real prefills, and save their KV for the replay strategy."""
    return run_isolated(run_record, config, progress or ignore)


def diff(
    before: str | Path | BenchResult | SizeResult,
    after: str | Path | BenchResult | SizeResult,
    fail_over: float | None = None,
) -> DiffResult:
    """With `fail_over`, it has `failed` if `after` measurably loses by over that percentage."""
    if fail_over is not None and not 0 <= fail_over < math.inf:
        raise KVFillError(f"the limit must be a percentage of 0 or more, not {fail_over}")
    a, b = load_comparable(before), load_comparable(after)
    if isinstance(a, SizeResult) and isinstance(b, SizeResult):
        return diff_sizings(a, b, fail_over)
    if isinstance(a, SizeResult) or isinstance(b, SizeResult):
        raise KVFillError("a result of `size` can be set only against another")
    return diff_sweeps(a, b, fail_over)
