"""What `compare` runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from kvfill.measure.config import DEFAULT_OUTPUT_LEN, OutputLen, PromptsConfig, SavedConfig, Tail
from kvfill.measure.config_types import Count, Flag, Length, Positive, StrategyChoice

DEFAULT_COMPARE_COUNT, DEFAULT_COMPARE_CONTEXT = 8, 1024


class CompareConfig(PromptsConfig, SavedConfig):
    """The prompts as one batch, with a real prefill and with each strategy."""

    context: Annotated[
        Length | None,
        Flag(
            "TOKENS",
            "cut prompts to this length; without --prompts, their length "
            f"(default: {DEFAULT_COMPARE_CONTEXT})",
        ),
    ] = None
    count: Annotated[
        Count | None, Flag("N", f"use the first N prompts (default: up to {DEFAULT_COMPARE_COUNT})")
    ] = None
    strategies: Annotated[
        Sequence[StrategyChoice],
        Flag(
            "NAME|JSON",
            "compare only this one, or `real`; repeat it for more (default: every installed one, "
            "and `real` where the values matter)",
            "--strategy",
            repeats=True,
        ),
    ] = ()
    recording: Annotated[
        str | Path | None, Flag("DIR", "for replay (default: record one first)")
    ] = None
    tolerance: Annotated[
        Positive, Flag("PERCENT", "how far from real prefill a recommended strategy may be")
    ] = 5.0
    uncached_prompt_tokens: Tail = None
    output_len: OutputLen = DEFAULT_OUTPUT_LEN
    repeats: Annotated[
        Length, Flag("N", "rounds to time (default: 5, and more while a verdict is open)")
    ] = 5
