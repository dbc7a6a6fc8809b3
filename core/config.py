"""The connector's `kv_connector_extra_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, field_validator

from kvfill.errors import KVFillError
from kvfill.plugins import RawStrategy, Strategy, StrategyOptions
from kvfill.plugins.checks import blamed_on
from kvfill.plugins.discovery import find_strategy
from kvfill.plugins.options import validate

WHERE = "kv_connector_extra_config"


class ExtraConfig(StrategyOptions):
    strategy: Any = Field(
        "constant", description="A strategy's name, or an object with its `name` and options."
    )
    on_preempt: Literal["refill", "recompute"] = Field(
        "recompute",
        description="Let the engine recompute a preempted request, as a decode instance does, or "
        "fill it again.",
    )
    startup_fill: bool = Field(
        False, description="Fill the whole cache once, before serving. Synthetic strategies only."
    )
    fill_mean: float = Field(
        0.015, description="The built-in connector's key: the constant, or the mean of `random`."
    )
    fill_std: float = Field(
        0.0, ge=0, description="The built-in connector's key: above 0 it selects `random`."
    )

    @field_validator("startup_fill", mode="before")
    @classmethod
    def _read_quoted_boolean(cls, value: object) -> object:
        if isinstance(value, str):
            return {"true": True, "false": False}.get(value.lower(), value)
        return value


@dataclass(frozen=True)
class FillConfig:
    strategy: Strategy
    refill: bool = False
    startup_fill: bool = False

    @property
    def loads_only_finite_pages(self) -> bool:
        """Whole ones. Of the bytes that a plugin brings ready-made, kvfill knows nothing."""
        supplies_tokens = bool(self.strategy.fidelities())
        is_checked = self.strategy.writes and not isinstance(self.strategy, RawStrategy)
        return is_checked or not supplies_tokens


def parse_config(extra_config: object) -> FillConfig:
    if not isinstance(extra_config, Mapping):
        raise KVFillError(f"{WHERE} must be a JSON object, not {extra_config!r}")
    config = validate(ExtraConfig, extra_config, WHERE)
    choice = config.strategy
    if builtin_keys := sorted({"fill_mean", "fill_std"} & config.model_fields_set):
        if "strategy" in config.model_fields_set:
            raise KVFillError(
                f"{WHERE}: {' and '.join(map(repr, builtin_keys))} cannot be mixed with "
                "'strategy'; use the strategy's own options"
            )
        if config.fill_std:
            choice = {"name": "random", "mean": config.fill_mean, "std": config.fill_std}
        else:
            choice = {"name": "constant", "value": config.fill_mean}
    strategy = build_strategy(choice)
    if config.startup_fill and strategy.fidelities() != {"synthetic"}:
        raise KVFillError(
            f"{WHERE}: 'startup_fill' needs a synthetic strategy; "
            f"{strategy.name!r} fills by the request"
        )
    return FillConfig(strategy, config.on_preempt == "refill", config.startup_fill)


def build_strategy(choice: object) -> Strategy:
    """The strategy for a name, or for an object with a name and options."""
    options = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise KVFillError(
            "'strategy' must be a name, or an object with a 'name' and options, "
            f"not {'null' if choice is None else repr(choice)}"
        )
    strategy = find_strategy(name)
    validated = validate(strategy.Options, options, f"strategy {name!r}")
    with blamed_on(strategy, "__init__"):
        return strategy(validated)


def describe_strategy(strategy: Strategy, choice: object) -> dict[str, Any]:
    """The choice that built a strategy, with every option spelled out."""
    name = choice["name"] if isinstance(choice, Mapping) else choice
    return {"name": name, **strategy.options.model_dump(mode="json", by_alias=True)}
