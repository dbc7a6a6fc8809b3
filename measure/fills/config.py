"""What `record` is asked, and what it returns."""

from pathlib import Path
from typing import Annotated

from kvfill.core.starter.openings import STARTER_PASSAGE_TOKENS, STARTER_PASSAGES
from kvfill.measure.config import PromptsConfig
from kvfill.measure.config_types import Count, Flag, Length
from kvfill.measure.results.models import Result


class RecordConfig(PromptsConfig):
    """The prompts to add to the recording in `out`."""

    context: Annotated[
        Length | None,
        Flag(
            "TOKENS",
            "cut prompts to this length; without --prompts, their length "
            f"(default: {STARTER_PASSAGE_TOKENS})",
        ),
    ] = None
    count: Annotated[
        Count | None,
        Flag("N", f"use the first N prompts (default: all, or {STARTER_PASSAGES} passages)"),
    ] = None
    out: Annotated[str | Path, Flag("DIR", "a new folder, or one to add to")]


class RecordResult(Result):
    """How many prompts were recorded, and how many the folder now holds."""

    recorded: int
    total: int
    agrees_with_prefill: bool | None = None
