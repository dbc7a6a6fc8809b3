"""A real prefill as a strategy, which the commands offer and a server does not."""

from collections.abc import Mapping

from kvfill.core.config import ANY_MODEL, FillConfig, ModelTraits, parse_config
from kvfill.plugins import Fidelity, Offer, Request, Strategy, StrategyOptions
from kvfill.plugins.discovery import PREFILL


class RealPrefill(Strategy):
    """Supplies no token, so the engine computes them all."""

    name = PREFILL
    writes = False

    def fidelities(self) -> set[Fidelity]:
        return set()

    def offer(self, request: Request) -> Offer:
        return Offer(0)


def parse_config_or_prefill(
    extra_config: Mapping[str, object], model: ModelTraits = ANY_MODEL
) -> FillConfig:
    if extra_config.get("strategy") == PREFILL:
        return FillConfig(RealPrefill(StrategyOptions()))
    return parse_config(extra_config, model)
