"""What a recipe's own --kv-transfer-config says, before kvfill's connector takes its place."""

from collections.abc import Iterator, Mapping
from typing import Any

from kvfill.measure.config_types import StrategyChoice

EXTRA = "kv_connector_extra_config"


def own_transfer_config(
    recipe: Mapping[str, Any] | None, module: str, strategy: object
) -> dict[str, Any]:
    """For an engine that kvfill starts, with the connector in `module`."""
    from kvfill.core.vllm.own_engine import REPLACES

    extra: dict[str, Any] = {"strategy": strategy}
    if recipe and recipe["kv_connector"]:
        extra[REPLACES] = dict(recipe)
        for connector in filter(is_ours, _connectors(recipe)):
            extra |= {
                k: v
                for k, v in (connector.get(EXTRA) or {}).items()
                if k in ("on_preempt", "uncached_prompt_tokens")
            }
    return {
        "kv_connector": "DecodeBenchConnector",  # Some models admit no other name.
        "kv_connector_module_path": module,
        "kv_role": (recipe or {}).get("kv_role") or "kv_both",
        EXTRA: extra,
    }


def strategy_of(transfer: Mapping[str, Any], model: Any) -> StrategyChoice | None:
    """The strategy that a server would fill with. None unless the connector is kvfill's."""
    from kvfill.core.config import describe_strategy, parse_config

    for connector in filter(is_ours, _connectors(transfer)):
        extra = connector.get(EXTRA) or {}
        strategy = parse_config(extra, model).strategy
        choice: StrategyChoice = extra.get("strategy") or describe_strategy(strategy, strategy.name)
        return choice
    return None


def _connectors(transfer: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield transfer
    extra = transfer.get(EXTRA)
    children = extra.get("connectors") if isinstance(extra, Mapping) else None
    if transfer.get("kv_connector") == "MultiConnector" and isinstance(children, list):
        for child in children:
            yield from _connectors(child) if isinstance(child, Mapping) else ()


def is_ours(connector: Mapping[str, Any]) -> bool:
    module = connector.get("kv_connector_module_path")
    return module == "kvfill" or (
        module is None and connector.get("kv_connector") == "KVFillConnector"
    )
