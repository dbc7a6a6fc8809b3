"""What `kvfill bench`, `compare` and `record` do, from Python. docs/python.md is the manual."""

from kvfill.errors import KVFillError
from kvfill.measure.api import bench, compare, record
from kvfill.measure.config import BenchConfig, CompareConfig, RecordConfig
from kvfill.measure.loading import load
from kvfill.measure.progress import Progress
from kvfill.measure.results import BenchResult, CompareResult, Outcome, Point, RecordResult

__all__ = [
    "BenchConfig",
    "BenchResult",
    "CompareConfig",
    "CompareResult",
    "KVFillError",
    "Outcome",
    "Point",
    "Progress",
    "RecordConfig",
    "RecordResult",
    "bench",
    "compare",
    "load",
    "record",
]
