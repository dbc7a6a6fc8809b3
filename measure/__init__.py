"""What the measuring commands do, from Python. docs/api.md is the manual."""

from kvfill.errors import KVFillError
from kvfill.measure.api import bench, compare, diff, rank, record, size
from kvfill.measure.caveats import Caveat
from kvfill.measure.commands import load
from kvfill.measure.comparison.config import CompareConfig
from kvfill.measure.comparison.result import CompareResult, Outcome
from kvfill.measure.fills.config import RecordConfig, RecordResult
from kvfill.measure.progress import Progress
from kvfill.measure.results.difference import DiffResult, Undecided
from kvfill.measure.results.ranking import Ranking
from kvfill.measure.sizing.config import SizeConfig
from kvfill.measure.sizing.result import SizeResult, Trial
from kvfill.measure.sweep.config import BenchConfig
from kvfill.measure.sweep.result import BenchResult, Point

__all__ = [
    "BenchConfig",
    "BenchResult",
    "Caveat",
    "CompareConfig",
    "CompareResult",
    "DiffResult",
    "KVFillError",
    "Outcome",
    "Point",
    "Progress",
    "Ranking",
    "RecordConfig",
    "RecordResult",
    "SizeConfig",
    "SizeResult",
    "Trial",
    "Undecided",
    "bench",
    "compare",
    "diff",
    "load",
    "rank",
    "record",
    "size",
]
