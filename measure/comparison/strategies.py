"""Which fills a comparison runs."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from kvfill.errors import KVFillError
from kvfill.measure.comparison.config import CompareConfig
from kvfill.measure.config import AUTO, REAL
from kvfill.measure.config_types import StrategyChoice
from kvfill.measure.fills.choice import fill_of, replay_of
from kvfill.measure.fills.fill import Fill
from kvfill.plugins.discovery import discover, find_strategy
from kvfill.strategies.replay import Replay


class ReplayOfThePrompts:
    """It becomes a `Fill` once a comparison has recorded its prompts."""


Wanted: TypeAlias = Fill | ReplayOfThePrompts


def fills_to_compare(config: CompareConfig, say: Callable[[str], object]) -> dict[str, Wanted]:
    """By the name of their run."""
    for problem in [] if config.strategies else discover().problems:
        say(f"Left out: {problem}")
    fills: dict[str, Wanted] = {}
    for choice in config.strategies or discover().usable:
        try:
            name, wanted = _to_compare(choice, config.recording)
        except KVFillError as error:
            if config.strategies or choice == Replay.name:
                raise
            say(f"Left out: {error}. Give its options with --strategy.")
            continue
        fills[f"{name} #{len(fills) + 1}" if name in fills else name] = wanted
    return fills


def _to_compare(choice: StrategyChoice, recording: str | Path | None) -> tuple[str, Wanted]:
    if isinstance(choice, str) and choice not in (REAL, AUTO) and find_strategy(choice) is Replay:
        return Replay.name, fill_of(replay_of(recording)) if recording else ReplayOfThePrompts()
    fill = fill_of(REAL if choice == AUTO else choice)
    return fill.name, fill
