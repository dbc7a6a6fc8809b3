"""What `bench` measures."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import model_validator

from kvfill.measure.config import (
    DEFAULT_OUTPUT_LEN,
    DeploymentConfig,
    FirstRequests,
    OutputLen,
    Tail,
)
from kvfill.measure.config_types import Contexts, Count, Counts, Flag, Percentile, Positive
from kvfill.measure.prompt_options import FILE_KINDS, PromptOptions

DEFAULT_CONTEXTS = (1024,)
# With a precision to reach. Fewer repeats agree by luck too often.
MIN_PRECISE_REPEATS, MAX_PRECISE_REPEATS = 5, 30


class BenchConfig(PromptOptions, DeploymentConfig):
    """Every batch at every context."""

    model_config = DeploymentConfig.model_config

    contexts: Annotated[
        Contexts,
        Flag(
            "LIST",
            "prompt lengths, such as 512,2k,128k, or a mix such as 2k..64k; k is 1024 "
            "(default: 1k)",
            "--context",
        ),
    ] = DEFAULT_CONTEXTS
    prompts: Annotated[
        str | Path | None,
        Flag("FILE", f"take the mix of lengths from a data set or a trace. {FILE_KINDS}"),
    ] = None
    count: FirstRequests = None
    batches: Annotated[
        Counts,
        Flag("LIST", "requests that decode together, such as 1,4,64 (default: 1)", "--batch"),
    ] = (1,)
    max_tpot_ms: Annotated[
        Positive | None, Flag("X", "also find the largest batch that stays under X at each context")
    ] = None
    percentile: Annotated[
        Percentile | None,
        Flag(
            "P",
            "hold this percentile of the step time to --max-tpot-ms, such as 99 (default: TPOT)",
        ),
    ] = None
    uncached_prompt_tokens: Tail = None
    output_len: OutputLen = DEFAULT_OUTPUT_LEN
    repeats: Annotated[
        Count, Flag("N", "runs of each point (default: at least 3, and more until they agree)")
    ] = 3
    precision: Annotated[
        Positive | None,
        Flag(
            "PERCENT",
            "repeat each point until its 95% interval is within this, "
            f"from {MIN_PRECISE_REPEATS} to {MAX_PRECISE_REPEATS} times",
        ),
    ] = None
    explain: Annotated[
        bool,
        Flag(
            None,
            "once the points are timed, run each again to find where its step's time goes, and "
            "how many bytes it moves",
        ),
    ] = False
    csv_path: Annotated[str | Path | None, Flag("FILE", "write the points", "--csv")] = None

    @model_validator(mode="after")
    def _has_a_use_for_each_field(self) -> Self:
        self.require_beside("prompts", "count", *PromptOptions.model_fields)
        if self.prompts is not None and tuple(self.contexts) != DEFAULT_CONTEXTS:
            raise ValueError("--prompts gives the lengths, so leave out --context")
        return self
