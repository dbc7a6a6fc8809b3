"""The connector of the engines that kvfill starts itself. No client can reach what it adds.

kvfill calls it directly, in the scheduler and in each worker, to change the strategy.
So one engine start serves a whole comparison, and its runs can be interleaved.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from kvfill.core.config import ANY_MODEL, FillConfig, ModelTraits
from kvfill.core.starter.strategy import Real
from kvfill.core.vllm.connector import KVFillConnector
from kvfill.core.vllm.real_prefill import parse_config_or_prefill
from kvfill.core.vllm.recording_scheduler import find_connector
from kvfill.core.vllm.scheduler import ConnectorScheduler
from kvfill.core.vllm.worker import ConnectorWorker
from kvfill.log import WarningCollector, logger
from kvfill.plugins import Strategy

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# The key of the extra config that holds the --kv-transfer-config of the user's recipe.
REPLACES = "replaces"


class OwnEngineConnector(KVFillConnector):
    """Its own methods are called only while no request is in the engine."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        self._warnings = WarningCollector()
        self._schedulers: dict[str, ConnectorScheduler] = {}
        self._workers: dict[str, ConnectorWorker | None] = {}
        super().__init__(vllm_config, role, kv_cache_config)
        self._key = json.dumps(self._kv_transfer_config.kv_connector_extra_config.get("strategy"))

    @classmethod
    def read_config(cls, extra_config: Any, model: ModelTraits = ANY_MODEL) -> FillConfig:
        return parse_config_or_prefill(
            {k: v for k, v in extra_config.items() if k != REPLACES}, model
        )

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        connector, transfer = _replaced(vllm_config.kv_transfer_config)
        if connector is None:
            return None
        theirs = copy.copy(vllm_config)
        theirs.kv_transfer_config = transfer
        return cast(str | None, connector.get_required_kvcache_layout(theirs))

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        """The deployment would not have the kernels that its own connector turns off."""
        connector, transfer = _replaced(kv_transfer_config)
        if transfer and not (connector and connector.only_restores_canonical_kv(transfer)):
            return False
        return super().only_restores_canonical_kv(kv_transfer_config)

    def advise_on_strategy(self) -> None:
        """A measurement's result has advice of its own."""

    def set_strategy(self, choice: object) -> None:
        """Each is started once, however often it is chosen. `real` needs some steps for that."""
        key = json.dumps(choice)
        extra = {**self._kv_transfer_config.kv_connector_extra_config, "strategy": choice}
        if self.role == KVConnectorRole.SCHEDULER:
            self._schedulers[self._key] = self._scheduler
            if key in self._schedulers:
                self._scheduler = self._schedulers[key]
            else:
                self._start_scheduler(self.read_config(extra))
        else:
            self._workers[self._key] = self._worker
            if key not in self._workers:
                self._workers[key] = self._new_worker(self.read_config(extra))
            self._worker = self._workers[key]
        self._key = key

    def _start_scheduler(self, config: FillConfig) -> None:
        self._scheduler = self._new_scheduler(config)
        self._scheduler.bind(self._kv_cache_manager)
        if isinstance(config.strategy, Real):
            self.requests.start(self._with_starter(config))

    @property
    def strategy(self) -> Strategy:
        return self._scheduler.strategy

    def get_warnings(self) -> list[str]:
        return self._warnings.messages

    def wipe_cache(self) -> None:
        with torch.inference_mode():  # The cache may have been made in this mode.
            for view in self.cache_views():
                view.zero_()

    def cache_views(self) -> list[torch.Tensor]:
        return [layer.view for group in self._groups for layer in group.layers]


# Some models admit a connector only under the built-in one's name.
DecodeBenchConnector = OwnEngineConnector


def _replaced(ours: KVTransferConfig) -> tuple[Any, KVTransferConfig | None]:
    """The class of the recipe's own connector, if that is installed here, and its config."""
    if not (given := ours.kv_connector_extra_config.get(REPLACES)):
        return None, None
    transfer = KVTransferConfig(**given)
    try:
        return KVConnectorFactory.get_connector_class(transfer), transfer
    except (ImportError, AttributeError, ValueError) as error:
        logger.warning(
            "The connector %s cannot be loaded here, so it cannot say which cache layout it needs "
            "(%s). VLLM_KV_CACHE_LAYOUT sets one.",
            transfer.kv_connector,
            error,
        )
        return None, transfer


def own_connector(outermost: KVConnectorBase_V1 | None = None) -> OwnEngineConnector:
    """By default this worker's. For HiSparse, vLLM puts it into a `MultiConnector`."""
    return cast(OwnEngineConnector, find_connector(outermost))


def own_counts(stats: Mapping[str, Any]) -> Mapping[str, float]:
    """A `MultiConnector` has each child's stats under the name of its class."""
    counts: Mapping[str, Any] = stats.get(OwnEngineConnector.__name__, stats)
    return {name: count for name, count in counts.items() if not isinstance(count, Mapping)}
