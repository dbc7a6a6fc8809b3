"""What the measuring commands do, from Python. docs/api.md is the manual."""

from kvfill.errors import KVFillError
from kvfill.measure.api import bench, compare, diff, record, size
from kvfill.measure.caveats import Caveat
from kvfill.measure.config import BenchConfig, CompareConfig, RecordConfig, SizeConfig
from kvfill.measure.progress import Progress
from kvfill.measure.results.load import load
from kvfill.measure.results.models import (
    BenchResult,
    CompareResult,
    DiffResult,
    Outcome,
    Point,
    RecordResult,
)
from kvfill.measure.sizing.result import SizeResult, Trial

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
    "RecordConfig",
    "RecordResult",
    "SizeConfig",
    "SizeResult",
    "Trial",
    "bench",
    "compare",
    "diff",
    "load",
    "record",
    "size",
]
