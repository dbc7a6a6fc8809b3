"""Whether what the cache holds decides the work of a step.

Where it does not, the values still move a GPU's power and so its clock, by a few percent.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# A config has one of these if the model attends to the tokens that an indexer selects.
SPARSE_ATTENTION_KEYS = ("index_topk", "indexer_budget", "sparse_attention_config")


def is_sparse(model: ModelConfig) -> bool:
    return any(getattr(model.hf_text_config, key, None) for key in SPARSE_ATTENTION_KEYS)


def why_values_matter(model: ModelConfig, speculates: bool) -> str | None:
    """What depends on the KV's values, in words that can follow "because"."""
    applies = {
        "the routing to experts": model.is_moe,
        "the tokens that sparse attention reads": is_sparse(model),
        "the acceptance of drafts": speculates,
    }
    dependents = [words for words, is_so in applies.items() if is_so]
    return f"the cache's values decide {' and '.join(dependents)}" if dependents else None


def has_dummy_weights(vllm_config: VllmConfig) -> bool:
    return bool(vllm_config.load_config.load_format == "dummy")
