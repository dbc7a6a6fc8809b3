"""Measure vLLM's decode speed at long context without paying for prefill."""

from typing import Any

__version__ = "0.4.0"
# Some models admit a connector only under a built-in one's name.
CONNECTOR_NAMES = ("KVFillConnector", "DecodeBenchConnector", "PrefillBenchConnector")


def __getattr__(name: str) -> Any:
    """Serve `"kv_connector_module_path": "kvfill"` without importing vLLM any earlier."""
    if name not in CONNECTOR_NAMES:
        raise AttributeError(f"module 'kvfill' has no attribute {name!r}")
    from kvfill.core.vllm.features import CONNECTOR
    from kvfill.core.vllm.requirement import require

    require(CONNECTOR)
    from kvfill.core.vllm.connector import KVFillConnector

    return KVFillConnector
