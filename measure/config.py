"""What to measure. The commands' flags have the same meanings and defaults."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    SecretStr,
    model_validator,
)

from kvfill.measure.prompt_options import PromptOptions

DEFAULT_CONTEXTS = (1024,)
DEFAULT_COMPARE_COUNT, DEFAULT_COMPARE_CONTEXT = 8, 1024
STARTER_PASSAGES, STARTER_PASSAGE_TOKENS = 32, 256
# Not strategies of the connector: a measurement turns each into one, once it knows its engine.
AUTO, REAL = "auto", "real"
# The batch that a search is taken to reach, for sizing a starter recording and a server.
SEARCHED_BATCH = 4096
# A point whose 95% interval reaches further than this is noisy, unless a precision was given.
NOISY_PERCENT = 10
# With no token for this long a server has stalled. A real prefill is silent for minutes, and the
# death of a server that kvfill started is seen at once.
STALL_SECONDS, PATIENT_STALL_SECONDS = 60.0, 600.0
# What the client of a server holds at once. A stream takes a descriptor and a port, and a prompt
# token about seven bytes.
MAX_STREAMS, MAX_PROMPT_TOKENS = 1 << 14, 1 << 28
# A GPU under load takes a while to reach its power limit. So a step there counts after this long
# under load, and a point is timed for this long.
SETTLING_SECONDS, TIMED_SECONDS = 2.0, 2.0
# To that end no run is added after this long, and an output grows by at most this of its context.
MAX_SECONDS_TO_SETTLE, MAX_GROWTH_TO_SETTLE = 10.0, 0.04
# With a precision to reach. Fewer repeats agree by luck too often.
MIN_PRECISE_REPEATS, MAX_PRECISE_REPEATS = 5, 30
# In one command, or one report. A plot has few more looks to tell configurations apart by.
MAX_CONFIGURATIONS, MAX_STARTS = 64, 100


def _ascending(ends: tuple[int, int]) -> tuple[int, int]:
    if ends[0] > ends[1]:
        raise ValueError("a range names its shortest length first")
    return ends


Length: TypeAlias = Annotated[int, Field(ge=2)]
LengthRange: TypeAlias = Annotated[tuple[Length, Length], AfterValidator(_ascending)]
Count: TypeAlias = Annotated[int, Field(ge=1)]
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Percentile: TypeAlias = Annotated[float, Field(gt=1, lt=100)]  # 0.99 is a mistake
# A name, or an object with a name and options, as the connector's `strategy` key takes it.
StrategyChoice: TypeAlias = str | dict[str, JsonValue]


class EngineConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | Path | None = None  # None where a `--config` file among the flags names it
    engine_flags: Sequence[str] = ()
    verbose: bool = False


class SavedConfig(EngineConfig):
    json_path: str | Path | None = None
    html_path: str | Path | None = None


class TimingConfig(SavedConfig):
    output_len: Length = 32


class DeploymentConfig(EngineConfig):
    """An engine to start, or with `url`, a server that is running."""

    model_config = ConfigDict(hide_input_in_errors=True)  # It may hold the API key.

    strategy: StrategyChoice = AUTO
    # Each overrides what `vllm serve` gives a request that names none.
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    url: str | Annotated[Sequence[str], Field(min_length=1)] | None = None  # of each front end
    api_key: SecretStr | None = None
    recording: str | Path | None = None
    devices: Count | None = None
    stall_timeout: Positive | None = None  # in seconds

    @model_validator(mode="after")
    def _has_a_use_for_the_servers_fields(self) -> Self:
        self._require("url", "api_key", "recording", "devices")
        return self

    def sampling_overrides(self) -> dict[str, float]:
        return self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)

    def _require(self, needed: str, *users: str) -> None:
        if getattr(self, needed) is None and (given := [n for n in users if getattr(self, n)]):
            raise ValueError(f"--{given[0].replace('_', '-')} has a use only with --{needed}")


class BenchConfig(DeploymentConfig, TimingConfig, PromptOptions):
    """Every batch at every context."""

    model_config = DeploymentConfig.model_config

    contexts: Sequence[Length | LengthRange] = Field(DEFAULT_CONTEXTS, min_length=1)
    prompts: str | Path | None = None  # a data set or a trace, in place of `contexts`
    count: Count | None = None
    batches: Sequence[Count] = Field((1,), min_length=1)
    max_tpot_ms: Positive | None = None
    percentile: Percentile | None = None
    repeats: Count = 3
    precision: Positive | None = None  # in percent
    explain: bool = False
    csv_path: str | Path | None = None

    @model_validator(mode="after")
    def _has_a_use_for_each_field(self) -> Self:
        self._require("prompts", "count", *PromptOptions.model_fields)
        if self.prompts is not None and tuple(self.contexts) != DEFAULT_CONTEXTS:
            raise ValueError("--prompts gives the lengths, so leave out --context")
        return self


class SizeConfig(DeploymentConfig, SavedConfig, PromptOptions):
    """The replicas that hold a trace's busiest window."""

    model_config = DeploymentConfig.model_config

    prompts: str | Path  # a trace, or a data set
    max_tpot_ms: Positive
    percentile: Percentile | None = None
    rate: Positive | None = None  # requests a second, in place of the file's own
    window: Annotated[float, Field(ge=0.1, allow_inf_nan=False)] = 60.0  # in seconds
    price_per_gpu_hour: Positive | None = None
    output_len: Length | None = None  # where the file gives none
    count: Count | None = None


class PromptsConfig(EngineConfig, PromptOptions):
    prompts: str | Path | None = None  # None for passages that the model writes
    context: Length | None = None
    count: Count | None = None


class CompareConfig(PromptsConfig, TimingConfig):
    """The prompts as one batch, with a real prefill and with each strategy."""

    strategies: Sequence[StrategyChoice] = ()  # every installed one, if empty
    recording: str | Path | None = None
    tolerance: Positive = 5.0  # in percent
    repeats: int = Field(5, ge=2)


class RecordConfig(PromptsConfig):
    """The prompts to add to the recording in `out`."""

    out: str | Path
