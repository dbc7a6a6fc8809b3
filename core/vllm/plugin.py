"""The `vllm.general_plugins` entry point. It runs in every process of every vLLM run."""

from contextlib import suppress


def register() -> None:
    try:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    except ImportError:
        return  # A vLLM too old for kvfill must still start when kvfill is not asked for.
    with suppress(ValueError):  # already registered
        KVConnectorFactory.register_connector("KVFillConnector", "kvfill", "KVFillConnector")
