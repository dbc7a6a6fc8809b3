"""Checks the strategies that a user chose, before any engine starts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kvfill.core.config import build_strategy, describe_strategy
from kvfill.core.recording.reader import Recording
from kvfill.core.vllm.real_prefill import parse_offline_config
from kvfill.errors import KVFillError
from kvfill.measure.config import CompareConfig, StrategyChoice
from kvfill.plugins import Strategy
from kvfill.plugins.discovery import discover, find_strategy
from kvfill.strategies.replay import Replay


class Chosen(NamedTuple):
    description: dict[str, Any]  # with every option spelled out
    may_prefill: bool
    recording: Recording | None  # the one that it replays


def check_choice(choice: StrategyChoice) -> Chosen:
    strategy = parse_offline_config({"strategy": choice}).strategy
    fills_any_prompt = bool(strategy.fidelities() - {"exact"})
    return Chosen(describe_strategy(strategy, choice), not fills_any_prompt, recording_of(strategy))


def recording_of(strategy: Strategy) -> Recording | None:
    replays = isinstance(strategy, Replay)
    return Recording(Path(strategy.options.path).expanduser()) if replays else None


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
