"""What `--explain` adds to a point."""

from enum import StrEnum
from typing import Protocol

from kvfill.measure.results.models import Model


class Part(StrEnum):
    ATTENTION = "attention"  # with recurrent layers
    MATRIX_PRODUCTS = "matrix_products"
    EXPERTS = "experts"
    NORMS = "norms_and_activations"
    COMMUNICATION = "communication"
    SAMPLING = "sampling"
    OTHER = "other"
    IDLE = "idle"


class TimedPoint(Protocol):
    """What explaining needs to know of a sweep's point."""

    @property
    def batch(self) -> int: ...
    @property
    def step_ms_median(self) -> float: ...
    @property
    def steps_per_run(self) -> int: ...


class Explanation(Model):
    """Where a step's time goes, and the bytes that it must move."""

    weight_bytes: int | None = None
    kv_bytes: int | None = None
    achieved_gb_per_s: float | None = None
    peak_gb_per_s: float | None = None
    parts_ms: dict[str, float] = {}
