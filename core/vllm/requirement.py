"""Says in one line when vLLM is missing or lacks something, before an import fails deep down."""

import functools
import importlib
import importlib.util

from kvfill.errors import MissingVLLMError

SUPPORTED = "kvfill supports vLLM 0.32 to 0.35"
NEEDED = [
    ("vllm.v1.kv_cache_interface", "create_kv_cache_views"),
    ("vllm.v1.kv_cache_interface", "KVCacheConfig.transfer_group_ids"),
    ("vllm.distributed.kv_transfer.kv_connector.v1.base", "SupportsHMA"),
    (
        "vllm.distributed.kv_transfer.kv_connector.v1.base",
        "KVConnectorBase_V1.get_loaded_kv_cache_group_ids",
    ),
]


def require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise MissingVLLMError(f"vLLM is not installed; {SUPPORTED} (the `vllm` extra installs it)")
    for module, name in NEEDED:
        try:
            functools.reduce(getattr, name.split("."), importlib.import_module(module))
        except (ImportError, AttributeError) as error:
            cause = str(error).partition("\n")[0]
            raise MissingVLLMError(f"this vLLM lacks {name} ({cause}); {SUPPORTED}") from None
