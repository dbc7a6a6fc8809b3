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

from kvfill.measure.prompts.options import PromptOptions

DEFAULT_CONTEXTS = (1024,)
DEFAULT_COMPARE_COUNT, DEFAULT_COMPARE_CONTEXT = 8, 1024
STARTER_PASSAGES, STARTER_PASSAGE_TOKENS = 32, 256
# Not strategies of the connector: a measurement turns each into one, once it knows its engine.
AUTO, REAL = "auto", "real"
# With a precision to reach. Fewer repeats agree by luck too often.
MIN_PRECISE_REPEATS, MAX_PRECISE_REPEATS = 5, 30


def _ascending(ends: tuple[int, int]) -> tuple[int, int]:
    if ends[0] > ends[1]:
        raise ValueError("a range names its shortest length first")
    return ends


Length: TypeAlias = Annotated[int, Field(ge=2)]
LengthRange: TypeAlias = Annotated[tuple[Length, Length], AfterValidator(_ascending)]
Count: TypeAlias = Annotated[int, Field(ge=1)]
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# A name, or an object with a name and options, as the connector's `strategy` key takes it.
StrategyChoice: TypeAlias = str | dict[str, JsonValue]


class EngineConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | Path | None = None  # None where a `--config` file among the flags names it
    engine_flags: Sequence[str] = ()
    verbose: bool = False


class TimingConfig(EngineConfig):
    output_len: Length = 32
    json_path: str | Path | None = None
    html_path: str | Path | None = None


class BenchConfig(TimingConfig, PromptOptions):
    """Every batch at every context."""

    model_config = ConfigDict(hide_input_in_errors=True)  # It may hold the API key.

    contexts: Sequence[Length | LengthRange] = Field(DEFAULT_CONTEXTS, min_length=1)
    prompts: str | Path | None = None  # a data set or a trace, in place of `contexts`
    count: Count | None = None
    batches: Sequence[Count] = Field((1,), min_length=1)
    strategy: StrategyChoice = AUTO
    max_tpot_ms: Positive | None = None
    percentile: Annotated[float, Field(gt=1, lt=100)] | None = None  # 0.99 is a mistake
    repeats: Count = 3
    precision: Positive | None = None  # in percent
    csv_path: str | Path | None = None
    url: str | None = None  # of a running server, in place of an engine of ours
    api_key: SecretStr | None = None
    recording: str | Path | None = None
    devices: Count | None = None
    stall_timeout: Positive | None = None  # in seconds

    @model_validator(mode="after")
    def _has_a_use_for_each_field(self) -> Self:
        needs = {
            "url": ("api_key", "recording", "devices"),
            "prompts": ("count", *PromptOptions.model_fields),
        }
        for needed, names in needs.items():
            if getattr(self, needed) is None and (given := [n for n in names if getattr(self, n)]):
                raise ValueError(f"--{given[0].replace('_', '-')} has a use only with --{needed}")
        if self.prompts is not None and tuple(self.contexts) != DEFAULT_CONTEXTS:
            raise ValueError("--prompts gives the lengths, so leave out --context")
        return self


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
