"""Parses the fill that a user chose, once, and before any engine starts."""

from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from kvfill.core.config import describe_strategy
from kvfill.core.recording.manifest import MAX_PROMPTS
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.vllm.real_prefill import parse_config_or_prefill
from kvfill.measure.config import AUTO, REAL
from kvfill.measure.config_types import StrategyChoice
from kvfill.measure.fills.fill import Fill
from kvfill.plugins import ReplayStrategy, Strategy, StrategyOptions
from kvfill.plugins.options import validate
from kvfill.strategies.replay import Replay


class RealOptions(StrategyOptions):
    """The size of the starter recording that `real` stitches."""

    passages: int | None = Field(default=None, ge=1, le=MAX_PROMPTS)
    passage_tokens: int | None = Field(default=None, ge=2)


class Real(NamedTuple):
    """`real`, or `auto`. It becomes a `Fill` once an engine has made its starter recording."""

    options: RealOptions
    only_if_values_matter: bool = False


def parse_choice(choice: StrategyChoice) -> Fill | Real:
    options = dict(choice) if isinstance(choice, dict) else {"name": choice}
    name = options.pop("name", None)
    if name in (REAL, AUTO):
        return Real(validate(RealOptions, options, f"strategy {name!r}"), name == AUTO)
    return fill_of(choice)


def fill_of(choice: StrategyChoice) -> Fill:
    strategy = parse_config_or_prefill({"strategy": choice}).strategy
    fidelities, recording = strategy.fidelities(), recording_of(strategy)
    stitches = recording is not None and "stitched" in fidelities
    return Fill(
        name=strategy.name,
        choice=choice,
        description=describe_strategy(strategy, choice),
        may_prefill=not fidelities - {"exact"},
        is_synthetic="synthetic" in fidelities,
        recording=recording,
        stitched_bank_mib=strategy.options.bank_mib if stitches else None,
    )


def recording_of(strategy: Strategy) -> RecordingReader | None:
    return strategy.reader if isinstance(strategy, ReplayStrategy) else None


def stitching_of(folder: str | Path) -> StrategyChoice:
    """A measurement computes no prompt's rest, which would be a prefill among its steps."""
    return {"name": Replay.name, "path": str(folder), "on_miss": "stitch", "max_computed_tokens": 0}


def replay_of(folder: str | Path) -> StrategyChoice:
    return {"name": Replay.name, "path": str(folder)}
