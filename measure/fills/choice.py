"""Checks the strategies that a user chose, before any engine starts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from kvfill.core.config import build_strategy, describe_strategy
from kvfill.core.recording.manifest import MAX_PROMPTS
from kvfill.core.recording.reader import Recording
from kvfill.core.vllm.real_prefill import parse_offline_config
from kvfill.errors import KVFillError
from kvfill.measure.config import AUTO, REAL, CompareConfig, StrategyChoice
from kvfill.plugins import Strategy, StrategyOptions
from kvfill.plugins.discovery import discover, find_strategy
from kvfill.plugins.options import validate
from kvfill.strategies.replay import Replay


class RealOptions(StrategyOptions):
    """The size of the starter recording that `real` stitches."""

    passages: int | None = Field(default=None, ge=1, le=MAX_PROMPTS)
    passage_tokens: int | None = Field(default=None, ge=2)


class Chosen(NamedTuple):
    description: dict[str, Any]  # with every option spelled out
    may_prefill: bool
    recording: Recording | None  # the one that it replays
    is_synthetic: bool
    stitched_bank_mib: int | None  # None unless it stitches

    @property
    def stitches(self) -> bool:
        return self.stitched_bank_mib is not None


def check_choice(choice: StrategyChoice) -> Chosen:
    strategy = parse_offline_config({"strategy": choice}).strategy
    fidelities = strategy.fidelities()
    stitches = isinstance(strategy, Replay) and "stitched" in fidelities
    return Chosen(
        description=describe_strategy(strategy, choice),
        may_prefill=not fidelities - {"exact"},
        recording=recording_of(strategy),
        is_synthetic="synthetic" in fidelities,
        stitched_bank_mib=strategy.options.bank_mib if stitches else None,
    )


def real_options(choice: StrategyChoice, name: str = REAL) -> RealOptions | None:
    """If the choice has this name. An installed strategy keeps its own, whatever that is."""
    options = dict(choice) if isinstance(choice, dict) else {"name": choice}
    if options.pop("name", None) != name or name in discover().usable:
        return None
    return validate(RealOptions, options, f"strategy {name!r}")


def waits_for_the_engine(choice: StrategyChoice) -> bool:
    """Whether it is `real` or `auto`. Any other choice is checked."""
    if real_options(choice) or real_options(choice, AUTO):
        return True
    check_choice(choice)
    return False


def recording_of(strategy: Strategy) -> Recording | None:
    replays = isinstance(strategy, Replay)
    return Recording(Path(strategy.options.path).expanduser()) if replays else None


def stitching_of(folder: str | Path) -> StrategyChoice:
    """A measurement computes no prompt's rest, which would be a prefill among its steps."""
    return {"name": Replay.name, "path": str(folder), "on_miss": "stitch", "max_computed_tokens": 0}


def replay_of(folder: str | Path) -> StrategyChoice:
    return {"name": Replay.name, "path": str(folder)}


def choices_to_compare(
    config: CompareConfig, say: Callable[[str], object]
) -> dict[str, StrategyChoice | None]:
    """By the name of their run. None stands for a replay whose recording is still to be made."""
    for problem in [] if config.strategies else discover().problems:
        say(f"Left out: {problem}")
    choices: dict[str, StrategyChoice | None] = {}
    for choice in config.strategies or discover().usable:
        checked: StrategyChoice | None = choice
        if real_options(choice):
            choices[f"{REAL} #{len(choices) + 1}" if REAL in choices else REAL] = choice
            continue
        if isinstance(choice, str) and find_strategy(choice) is Replay:
            checked = replay_of(config.recording) if config.recording else None
        try:
            name = Replay.name if checked is None else build_strategy(checked).name
        except KVFillError as error:
            if config.strategies or isinstance(checked, dict):
                raise
            say(f"Left out: {error}. Give its options with --strategy.")
            continue
        choices[f"{name} #{len(choices) + 1}" if name in choices else name] = checked
    return choices
