"""Whether what the cache holds decides the work of a step.

Where it does not, the values still move a GPU's power and so its clock, by a few percent.
"""

from __future__ import annotations

import json
import shlex
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# A config has one of these if the model attends to the tokens that an indexer selects.
SPARSE_ATTENTION_KEYS = ("index_topk", "indexer_budget", "sparse_attention_config")


def why_values_matter(model: ModelConfig, speculates: bool) -> str | None:
    """What depends on the KV's values, in words that can follow "because"."""
    is_sparse = any(getattr(model.hf_text_config, key, None) for key in SPARSE_ATTENTION_KEYS)
    applies = {
        "the routing to experts": model.is_moe,
        "the tokens that sparse attention reads": is_sparse,
        "the acceptance of drafts": speculates,
    }
    dependents = [words for words, is_so in applies.items() if is_so]
    return f"the cache's values decide {' and '.join(dependents)}" if dependents else None


def has_dummy_weights(vllm_config: VllmConfig) -> bool:
    return bool(vllm_config.load_config.load_format == "dummy")


def advice_on_synthetic_kv(vllm_config: VllmConfig) -> str | None:
    """For a server with a synthetic strategy. With dummy weights, no KV is real."""
    model = vllm_config.model_config
    why = why_values_matter(model, vllm_config.speculative_config is not None)
    if not why or has_dummy_weights(vllm_config):
        return None
    strategy = {"name": "replay", "path": "starter", "on_miss": "stitch"}
    transfer = {"kv_connector": "KVFillConnector", "kv_role": "kv_both"}
    config = json.dumps(transfer | {"kv_connector_extra_config": {"strategy": strategy}})
    name = shlex.quote(model.model)
    return (
        f"a synthetic fill measures this model wrong, because {why}. For real KV at any length, "
        "run these two commands, each with your engine flags:\n"
        f"  kvfill record {name} --out starter\n"
        f"  vllm serve {name} --kv-transfer-config {shlex.quote(config)}"
    )
