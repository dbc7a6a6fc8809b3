"""What `size` is asked."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from kvfill.measure.config import DeploymentConfig, FirstRequests
from kvfill.measure.config_types import Flag, Length, Percentile, Positive
from kvfill.measure.prompt_options import FILE_KINDS, PromptOptions
from kvfill.measure.sizing.result import PoolRole, Role, Router, Unit

MOST_REPLICAS = 1 << 13


class SizeConfig(PromptOptions, DeploymentConfig):
    """The fewest replicas that meet a target in every window of a trace."""

    model_config = DeploymentConfig.model_config

    prompts: Annotated[
        str | Path, Flag("TRACE", f"the traffic: a log of requests, or a data set. {FILE_KINDS}")
    ]
    max_tpot_ms: Annotated[
        Positive | None,
        Flag("X", "the target: the most that a user may wait for each output token"),
    ] = None
    max_ttft_ms: Annotated[
        Positive | None,
        Flag("X", "the target for the time to the first token, which takes prefill"),
    ] = None
    role: Annotated[
        Role | None,
        Flag(
            "decode|prefill|both|split",
            "what a replica does; split sizes a prefill pool and a decode pool (default: both with "
            "--max-ttft-ms, and otherwise decode)",
            may_vary=True,
        ),
    ] = None
    percentile: Annotated[
        Percentile | None,
        Flag(
            "P",
            "hold this percentile to each target, such as 99 (default: the mean)",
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

    @property
    def chosen_role(self) -> Role:
        return self.role or ("both" if self.max_ttft_ms else "decode")

    @property
    def pace(self) -> float:
        """The target's seconds for each token of a pool. A prefill pool makes only the first."""
        return ((self.max_ttft_ms if self.role == "prefill" else self.max_tpot_ms) or 0) / 1000

    def of_pools(self) -> dict[PoolRole, Self]:
        role = self.chosen_role
        roles: list[PoolRole] = ["prefill", "decode"] if role == "split" else [role]
        return {each: self.model_copy(update={"role": each}) for each in roles}

    @model_validator(mode="after")
    def _has_the_targets_of_its_role(self) -> Self:
        role = self.chosen_role
        if role != "decode" and not self.max_ttft_ms:
            raise ValueError(f"--role {role} needs --max-ttft-ms, the target for the first token")
        if role != "prefill" and not self.max_tpot_ms:
            alone = ". With --role prefill, --max-ttft-ms is enough" if self.max_ttft_ms else ""
            raise ValueError(f"--max-tpot-ms is required, the target for each output token{alone}")
        if role == "split" and self.replicas:
            raise ValueError("--replicas is one pool's, so give --role prefill or --role decode")
        return self
