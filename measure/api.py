"""The public calls. Each runs its engine in a process of its own, and returns once that is gone."""

from kvfill.measure.config import BenchConfig, CompareConfig, RecordConfig
from kvfill.measure.jobs.bench import run_bench
from kvfill.measure.jobs.compare import run_compare
from kvfill.measure.jobs.record import run_record
from kvfill.measure.process.isolation import run_isolated
from kvfill.measure.progress import OnProgress, ignore
from kvfill.measure.reports.saving import ResultFiles
from kvfill.measure.results.models import BenchResult, CompareResult, RecordResult


def bench(config: BenchConfig, progress: OnProgress | None = None) -> BenchResult:
    """Measure decode speed at each context and batch."""
    with ResultFiles(config) as files:
        return run_isolated(run_bench, config, files.saving(progress or ignore))


def compare(config: CompareConfig, progress: OnProgress | None = None) -> CompareResult:
    """Measure how far each strategy is from a real prefill."""
    with ResultFiles(config) as files:
        return run_isolated(run_compare, config, files.saving(progress or ignore))


def record(config: RecordConfig, progress: OnProgress | None = None) -> RecordResult:
    """Run real prefills, and save their KV for the replay strategy."""
    return run_isolated(run_record, config, progress or ignore)
