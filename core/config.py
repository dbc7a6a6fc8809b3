"""The connector's `kv_connector_extra_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator

from kvfill.core.starter.strategy import Real
from kvfill.errors import KVFillError
from kvfill.plugins import RawStrategy, Strategy, StrategyOptions
from kvfill.plugins.checks import blamed_on
from kvfill.plugins.discovery import AUTO, REAL, find_strategy
from kvfill.plugins.options import validate

WHERE = "kv_connector_extra_config"
BUILT_IN_KEYS = {"fill_mean", "fill_std"}


class ModelTraits(NamedTuple):
    """What the choice of a strategy goes by."""

    why_values_matter: str | None = None
    is_sparse: bool = False
    has_dummy_weights: bool = False

    @property
    def needs_real_kv(self) -> bool:
        return bool(self.why_values_matter) and not self.has_dummy_weights

    @property
    def default_strategy(self) -> str:
        if self.needs_real_kv:
            return REAL
        return "random" if self.is_sparse else "constant"  # A constant ties an indexer's scores.


ANY_MODEL = ModelTraits()


class ExtraConfig(StrategyOptions):
    strategy: Any = Field(
        None,
        description="A strategy's name, or an object with its `name` and options. By default it is "
        "`real` where the values decide the model's speed, and otherwise `constant`.",
    )
    uncached_prompt_tokens: int = Field(
        1, ge=1, description="How many of a prompt's last tokens the engine computes itself."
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
    uncached_prompt_tokens: int = 1

    @property
    def loads_only_finite_pages(self) -> bool:
        """Whole ones. Of the bytes that a plugin brings ready-made, kvfill knows nothing."""
        supplies_tokens = bool(self.strategy.fidelities())
        is_checked = self.strategy.writes and not isinstance(self.strategy, RawStrategy)
        return is_checked or not supplies_tokens


def parse_config(extra_config: object, model: ModelTraits = ANY_MODEL) -> FillConfig:
    if not isinstance(extra_config, Mapping):
        raise KVFillError(f"{WHERE} must be a JSON object, not {extra_config!r}")
    config = validate(ExtraConfig, extra_config, WHERE)
    choice = config.strategy
    if "strategy" not in config.model_fields_set:
        choice = "constant" if config.startup_fill else model.default_strategy
    if builtin_keys := sorted(BUILT_IN_KEYS & config.model_fields_set):
        if "strategy" in config.model_fields_set:
            raise KVFillError(
                f"{WHERE}: {' and '.join(map(repr, builtin_keys))} cannot be mixed with "
                "'strategy'; use the strategy's own options"
            )
        if config.fill_std:
            choice = {"name": "random", "mean": config.fill_mean, "std": config.fill_std}
        else:
            choice = {"name": "constant", "value": config.fill_mean}
    strategy = build_strategy(choice, model)
    if config.startup_fill and strategy.fidelities() != {"synthetic"}:
        raise KVFillError(
            f"{WHERE}: 'startup_fill' needs a synthetic strategy; "
            f"{strategy.name!r} fills by the request"
        )
    return FillConfig(
        strategy, config.on_preempt == "refill", config.startup_fill, config.uncached_prompt_tokens
    )


def build_strategy(choice: object, model: ModelTraits = ANY_MODEL) -> Strategy:
    """The strategy for a name, or for an object with a name and options."""
    options = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise KVFillError(
            "'strategy' must be a name, or an object with a 'name' and options, "
            f"not {'null' if choice is None else repr(choice)}"
        )
    if name in (REAL, AUTO):
        real = Real(validate(Real.Options, options, f"strategy {name!r}"))
        return real if name == REAL or model.needs_real_kv else build_strategy("random")
    strategy = find_strategy(name)
    validated = validate(strategy.Options, options, f"strategy {name!r}")
    with blamed_on(strategy, "__init__"):
        return strategy(validated)


def describe_strategy(strategy: Strategy, choice: object) -> dict[str, Any]:
    """The choice that built a strategy, with every option spelled out."""
    name = choice["name"] if isinstance(choice, Mapping) else choice
    return {
        "name": strategy.name if name == AUTO else name,
        **strategy.options.model_dump(mode="json", by_alias=True),
    }
