"""The `vllm.general_plugins` entry point. It runs in every process of every vLLM run."""

import os
from contextlib import suppress

# Set only for the engines that kvfill starts. Any other keeps vLLM's own behaviour.
MENDS_ROUTING_VARIABLE = "KVFILL_MENDS_FORCED_ROUTING"


def register() -> None:
    try:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    except ImportError:
        return  # A vLLM too old for kvfill must still start when kvfill is not asked for.
    with suppress(ValueError):  # already registered
        KVConnectorFactory.register_connector("KVFillConnector", "kvfill", "KVFillConnector")
    if os.environ.get(MENDS_ROUTING_VARIABLE):
        from kvfill.core.vllm.forced_routing import leave_padding_unrouted

        leave_padding_unrouted()
