"""The parts of a step, as the keys of `Explanation.parts_ms`."""

from enum import StrEnum


class Part(StrEnum):
    ATTENTION = "attention"  # with recurrent layers
    MATRIX_PRODUCTS = "matrix_products"
    EXPERTS = "experts"
    NORMS = "norms_and_activations"
    COMMUNICATION = "communication"
    SAMPLING = "sampling"
    OTHER = "other"
    IDLE = "idle"
