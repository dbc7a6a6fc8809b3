"""Parses the fill that a user chose, once, and before any engine starts."""

from dataclasses import replace
from pathlib import Path
from typing import cast

from kvfill.core.config import ANY_MODEL, ModelTraits, describe_strategy
from kvfill.core.starter.strategy import Real
from kvfill.core.vllm.real_prefill import parse_config_or_prefill
from kvfill.measure.config import AUTO, REAL
from kvfill.measure.config_types import StrategyChoice
from kvfill.measure.fills.fill import Fill
from kvfill.plugins import ReplayStrategy
from kvfill.strategies.replay import Replay


def fill_of(choice: StrategyChoice, model: ModelTraits = ANY_MODEL) -> Fill:
    strategy = parse_config_or_prefill({"strategy": choice}, model).strategy
    fidelities, description = strategy.fidelities(), describe_strategy(strategy, choice)
    is_auto = (choice.get("name") if isinstance(choice, dict) else choice) == AUTO
    has_texts = isinstance(strategy, ReplayStrategy) and not isinstance(strategy, Real)
    return Fill(
        name=strategy.name,
        choice=description if is_auto else choice,
        description=description,
        may_prefill=not fidelities - {"exact"},
        is_synthetic="synthetic" in fidelities,
        texts=cast(ReplayStrategy, strategy).texts() if has_texts else None,
        reason=f"{strategy.name}, because {_why(model)}" if is_auto else None,
    )


def _why(model: ModelTraits) -> str:
    if not model.why_values_matter:
        return (
            "without experts, sparse attention or speculation, random values decode about as fast "
            "as real ones"
        )
    return (
        "with dummy weights no KV is real" if model.has_dummy_weights else model.why_values_matter
    )


def for_batch(fill: Fill, largest_batch: int) -> Fill:
    """A starter need be no larger than the measurement has a use for."""
    if fill.name != REAL or fill.description["largest_batch"]:
        return fill
    description = fill.description | {"largest_batch": largest_batch}
    return replace(fill, choice=description, description=description)


def replay_of(folder: str | Path) -> StrategyChoice:
    return {"name": Replay.name, "path": str(folder)}
