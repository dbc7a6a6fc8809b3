"""What an engine's KV depends on, in a form that changes neither with paths nor with cache size."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import try_to_load_from_cache

from kvfill.core.cache.numbers import dtype_name
from kvfill.core.recording.checkpoint import Fingerprint, fingerprint, read_config, what_affects_kv
from kvfill.core.vllm import compat
from kvfill.core.vllm.realism import has_dummy_weights

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig


def identity(vllm_config: VllmConfig) -> dict[str, Any]:
    """Call it in a worker, once the model is built."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    dummy = has_dummy_weights(vllm_config)
    dcp = parallel.decode_context_parallel_size
    weights = _weights(model, dummy)
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    described = {
        "model_weights": weights.beginnings,
        "model_weights_throughout": weights.throughout,
        "model_config": what_affects_kv(read_config(_folder(model.model, model)) | overrides),
        "loaded_config": _loaded_config(model),
        "long_rope": _uses_long_rope(),
        "disable_sliding_window": bool(model.disable_sliding_window),
        "dtype": dtype_name(model.dtype),
        "quantization": model.quantization,
        "tensor_parallel_size": parallel.tensor_parallel_size,
        "pipeline_parallel_size": parallel.pipeline_parallel_size,
        "prefill_context_parallel_size": parallel.prefill_context_parallel_size,
        "decode_context_parallel_size": dcp,
        "context_parallel_interleave": parallel.cp_kv_cache_interleave_size if dcp > 1 else None,
    }
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    if draft is not None and draft.model != model.model:
        described["draft_weights"], described["draft_weights_throughout"] = _weights(draft, dummy)
        described["draft_config"] = what_affects_kv(read_config(_folder(draft.model, draft)))
    return described


def revision(model_config: ModelConfig) -> str | None:
    """The commit of a model from the hub."""
    folder = _folder(model_config.model, model_config)
    in_hub_cache = folder is not None and folder.parent.name == "snapshots"
    return folder.name if folder and in_hub_cache else model_config.revision


def _folder(name: str, model_config: ModelConfig) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    try:
        config = try_to_load_from_cache(name, "config.json", revision=model_config.revision)
    except ValueError:  # not a repository's name
        return None
    return Path(config).parent if isinstance(config, str) else None


def _weights(model_config: ModelConfig, dummy: bool) -> Fingerprint:
    if dummy:
        return Fingerprint("dummy", "dummy")
    folder = _folder(model_config.model, model_config)
    unread = f"unread: {model_config.model} at {model_config.revision}"
    return (folder and fingerprint(folder)) or Fingerprint(unread, unread)


def _loaded_config(model_config: ModelConfig) -> dict[str, Any]:
    """The config that the model was built from.

    A file with its overrides is preferred, because a loaded config's keys change with the version
    of transformers. Where a function or another format made it, there is only the loaded one.
    """
    source = model_config.hf_config_path or model_config.model
    file = read_config(_folder(source, model_config))
    if not file or callable(model_config.hf_overrides) or model_config.config_format == "mistral":
        return what_affects_kv(model_config.hf_config.to_diff_dict())
    return what_affects_kv(file | (model_config.hf_overrides or {}))


def _uses_long_rope() -> bool:
    """LongRoPE picks its factors as it is built, before `max_model_len` is fitted to a cache."""
    return any(getattr(rope, "use_long_rope", False) for rope in compat.rotary_modules())
