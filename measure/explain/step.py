"""The step whose bytes are counted, and why they may not be."""

from collections.abc import Sequence
from typing import NamedTuple

from kvfill.measure.engines.flags import cause_of


class Uncountable(Exception):
    """Any count would be a guess, for the reason given."""


def reason(error: Exception) -> str:
    """An error's first sentence, to end a caveat with. Those of CUDA run on for many lines."""
    return cause_of(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


class Step(NamedTuple):
    """What one device does while every request gains its next tokens."""

    lengths: Sequence[int]  # each request's tokens, with the one that it computes
    tokens_per_request: float = 1  # that the model computes: above 1 with drafts
    microbatches: float = 1  # In a pipeline, each has a pass of its own through the weights.
    draft_passes: int = 0  # of a draft model, for each of those
