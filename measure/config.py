"""What the commands' configs share. A command's flags are made from its config's fields."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

from kvfill.measure.config_types import Count, Flag, Length, Positive, StrategyChoice
from kvfill.measure.prompt_options import FILE_KINDS, PromptOptions

DEFAULT_OUTPUT_LEN = 32
# `kvfill.plugins` has these names too, but takes torch to import.
AUTO, REAL = "auto", "real"
# With no token for this long a server has stalled. A real prefill is silent for minutes, and the
# death of a server that kvfill started is seen at once.
STALL_SECONDS, PATIENT_STALL_SECONDS = 60.0, 600.0
# In one command, or one report. A plot has few more looks to tell configurations apart by.
MAX_CONFIGURATIONS, MAX_STARTS = 64, 100
SAMPLING, SERVER, SEVERAL = "sampling", "a running `vllm serve`", "several configurations"

OutputLen: TypeAlias = Annotated[Length, Flag("TOKENS", "tokens that each request generates")]
Tail: TypeAlias = Annotated[
    Count | None,
    Flag(
        "N",
        "let the engine compute each prompt's last N tokens, outside the timed steps (default: 256 "
        "where the text of --prompts gets a stitched past, and otherwise 1)",
    ),
]
FirstRequests: TypeAlias = Annotated[Count | None, Flag("N", "read only its first N requests")]


def _sampling_flag(metavar: str, meaning: str) -> Flag:
    default = "(default: what `vllm serve` gives a request that names none)"
    return Flag(metavar, f"{meaning} {default}", group=SAMPLING, may_vary=True)


class Override(NamedTuple):
    """What one configuration does to one of vLLM's flags, under any of that flag's names."""

    flag: str  # with no dashes, and perhaps with a key of its JSON after a dot
    values: list[str] | None  # None takes the flag away.
    is_varied: bool = False


class EngineConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)  # for keys

    model: str | Path | None = None  # None where a `--config` file among the flags names it
    engine_flags: Sequence[str] = ()
    overrides: Sequence[Override] = ()  # Only vLLM's parser can lay them over `engine_flags`.
    verbose: Annotated[bool, Flag(None, "show vLLM's own log")] = False


class SavedConfig(EngineConfig):
    json_path: Annotated[str | Path | None, Flag("FILE", "write the results", "--json")] = None
    html_path: Annotated[str | Path | None, Flag("FILE", "write a report", "--html")] = None


class DeploymentConfig(SavedConfig):
    """An engine to start, or with `url`, a server that is running."""

    strategy: Annotated[
        StrategyChoice,
        Flag(
            "NAME|JSON",
            "what to fill with: `real` for stitched passages, `prefill` for a real prefill, or any "
            "strategy (default: auto, which is `real` where the values matter, or else `random`)",
            may_vary=True,
        ),
    ] = AUTO
    temperature: Annotated[float | None, Field(ge=0, le=2), _sampling_flag("T", "0 is greedy")] = (
        None
    )
    top_p: Annotated[float | None, Field(gt=0, le=1), _sampling_flag("P", "1 turns it off")] = None
    top_k: Annotated[int | None, Field(ge=-1), _sampling_flag("K", "0 turns it off")] = None
    url: Annotated[
        str | Annotated[Sequence[str], Field(min_length=1)] | None,
        Flag(
            "URL",
            "measure the server at this address, and MODEL is then optional; repeat it for each "
            "front end of one deployment",
            repeats=True,
            group=SERVER,
            may_vary=True,
        ),
    ] = None
    api_key: Annotated[
        SecretStr | None,
        Flag(
            "KEY",
            "its key; beside --url, --api-key KEY says the same (default: $VLLM_API_KEY)",
            "--url-api-key",
            group=SERVER,
        ),
    ] = None
    recording: Annotated[
        str | Path | None,
        Flag(
            "DIR",
            "build the prompts from the recording that it replays",
            group=SERVER,
            may_vary=True,
        ),
    ] = None
    devices: Annotated[
        Count | None,
        Flag(
            "N",
            "the GPUs behind the URL (default: as the server says)",
            group=SERVER,
            may_vary=True,
        ),
    ] = None
    stall_timeout: Annotated[
        Positive | None,
        Flag(
            "SECONDS",
            f"give up after this long with no token (default: {STALL_SECONDS:g}, or "
            f"{PATIENT_STALL_SECONDS:g} for a real prefill)",
            group=SERVER,
        ),
    ] = None
    starts: Annotated[
        Count,
        Field(le=MAX_STARTS),
        Flag(
            "N",
            "start each engine N times, in turns, to measure what differs between starts",
            group=SEVERAL,
        ),
    ] = 1
    out: Annotated[
        str | Path | None,
        Flag(
            "DIR",
            "keep each result and one page here; a second run measures only what is missing",
            group=SEVERAL,
        ),
    ] = None

    @model_validator(mode="after")
    def _has_a_use_for_the_servers_fields(self) -> Self:
        self.require_beside("url", "api_key", "recording", "devices")
        return self

    def sampling_overrides(self) -> dict[str, float]:
        return self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)

    def require_beside(self, needed: str, *users: str) -> None:
        given = [name for name in users if getattr(self, name)]
        if given and getattr(self, needed) is None:
            raise ValueError(f"--{given[0].replace('_', '-')} has a use only with --{needed}")


class PromptsConfig(PromptOptions, EngineConfig):
    """For a command that needs text."""

    model_config = EngineConfig.model_config

    prompts: Annotated[
        str | Path | None, Flag("FILE", f"{FILE_KINDS} (default: passages that the model writes)")
    ] = None
