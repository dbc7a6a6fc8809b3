"""What `size` is asked."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from kvfill.measure.config import DeploymentConfig, FirstRequests
from kvfill.measure.config_types import Flag, Length, Percentile, Positive
from kvfill.measure.prompt_options import FILE_KINDS, PromptOptions


class SizeConfig(PromptOptions, DeploymentConfig):
    """The replicas that hold a trace's busiest window."""

    model_config = DeploymentConfig.model_config

    prompts: Annotated[
        str | Path, Flag("TRACE", f"the traffic: a log of requests, or a data set. {FILE_KINDS}")
    ]
    max_tpot_ms: Annotated[
        Positive, Flag("X", "the target: the most that a user may wait for each output token")
    ]
    percentile: Annotated[
        Percentile | None,
        Flag(
            "P",
            "hold this percentile of the tokens to the target, such as 99 (default: their mean)",
        ),
    ] = None
    rate: Annotated[
        Positive | None,
        Flag(
            "R",
            "requests a second: it rescales the trace's times, or gives Poisson arrivals to a "
            "file that has none",
        ),
    ] = None
    window: Annotated[
        float,
        Field(ge=0.1, allow_inf_nan=False),
        Flag("SECONDS", "the length of the busiest stretch, which each trial replays"),
    ] = 60.0
    price_per_gpu_hour: Annotated[
        Positive | None,
        Flag(
            "PRICE",
            "also give the cost of a million output tokens, in the same currency",
            may_vary=True,
        ),
    ] = None
    output_len: Annotated[
        Length | None, Flag("TOKENS", "for requests whose output length the file does not give")
    ] = None
    count: FirstRequests = None
