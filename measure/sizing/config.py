"""What `size` is asked."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from kvfill.measure.config import DeploymentConfig, FirstRequests
from kvfill.measure.config_types import Flag, Length, Percentile, Positive
from kvfill.measure.prompt_options import FILE_KINDS, PromptOptions
from kvfill.measure.sizing.result import Router, Unit

MOST_REPLICAS = 1 << 13


class SizeConfig(PromptOptions, DeploymentConfig):
    """The fewest replicas that meet a target in every window of a trace."""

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
            "hold this percentile to the target, such as 99 (default: the mean)",
        ),
    ] = None
    percentile_of: Annotated[
        Unit,
        Flag(
            "tokens|requests",
            "hold the time of each token to the target, or each request's own TPOT, as `vllm bench "
            "serve` reports it (default: tokens)",
        ),
    ] = "tokens"
    router: Annotated[
        Router,
        Flag(
            "NAME",
            "how requests are spread over the replicas: least-loaded, round-robin or session-hash "
            "(default: least-loaded)",
            may_vary=True,
        ),
    ] = "least-loaded"
    replicas: Annotated[
        Annotated[int, Field(ge=1, le=MOST_REPLICAS)] | None,
        Flag("N", "try this pool with no search, sending the same requests on every run"),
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
        Flag("SECONDS", "the pool must meet the target in every stretch of this length"),
    ] = 60.0
    price_per_gpu_hour: Annotated[
        Positive | None,
        Flag(
            "PRICE",
            "also give the pool's cost, in the same currency",
            may_vary=True,
        ),
    ] = None
    output_len: Annotated[
        Length | None, Flag("TOKENS", "for requests whose output length the file does not give")
    ] = None
    count: FirstRequests = None
