"""What a model's KV depends on, in a form that does not change with the model's path."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvfill.core.cache.numbers import dtype_name
from kvfill.core.recording.safetensors import read_header

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

SAMPLED_TENSORS = 1024
SAMPLE_BYTES = 4096
OTHER_WEIGHT_FILES = (".bin", ".pt", ".pth", ".gguf")
# Keys of config.json that say how it was saved or is used, and nothing about the KV.
INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}


def identity(vllm_config: VllmConfig) -> dict[str, Any]:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    dummy = vllm_config.load_config.load_format == "dummy"
    dcp = parallel.decode_context_parallel_size
    described = {
        "model_weights": "dummy" if dummy else _weights_fingerprint(model),
        "model_config": _config(model),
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
        described["draft_weights"] = "dummy" if dummy else _weights_fingerprint(draft)
    return described


def revision(model_config: ModelConfig) -> str | None:
    """The commit of a model from the hub."""
    folder = _checkpoint_folder(model_config)
    in_hub_cache = folder is not None and folder.parent.name == "snapshots"
    return folder.name if folder and in_hub_cache else model_config.revision


def _checkpoint_folder(model_config: ModelConfig) -> Path | None:
    if Path(model_config.model).is_dir():
        return Path(model_config.model)
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(
            model_config.model, "config.json", revision=model_config.revision
        )
    except ValueError:  # not a repository's name
        return None
    return Path(config).parent if isinstance(config, str) else None


def _config(model_config: ModelConfig) -> dict[str, Any]:
    """The file and its overrides: the loaded config's keys change with transformers' version."""
    folder = _checkpoint_folder(model_config)
    config = {}
    if folder and (folder / "config.json").is_file():
        # Some configs hold Infinity, which strict JSON does not allow.
        config = json.loads((folder / "config.json").read_bytes(), parse_constant=str)
    if isinstance(model_config.hf_overrides, dict):
        config |= json.loads(json.dumps(model_config.hf_overrides, default=str))
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "default" or not rope:
        config.pop("max_position_embeddings", None)  # It moves keys only through rope scaling.
    return {key: value for key, value in config.items() if key not in INCIDENTAL}


def _weights_fingerprint(model_config: ModelConfig) -> str:
    """A hash of samples from across the checkpoint, which takes no longer for a huge one."""
    folder = _checkpoint_folder(model_config)
    weights = sorted(folder.glob("*.safetensors")) if folder else []
    spans = [
        (f"{name} {tensor.dtype} {tensor.shape}", path, tensor.start, tensor.stop)
        for path in weights
        for name, tensor in read_header(path).items()
    ]
    if folder and not spans:
        for path in folder.iterdir():
            if path.suffix in OTHER_WEIGHT_FILES:
                size = path.stat().st_size
                spans += [(f"{path.name} {i}", path, size * i // 64, size) for i in range(64)]
    if not spans:
        return f"unread: {model_config.model} at {model_config.revision}"
    digest = hashlib.sha256()
    for label, path, start, stop in sorted(spans)[:: -(-len(spans) // SAMPLED_TENSORS)]:
        with path.open("rb") as file:
            file.seek(start)
            digest.update(label.encode() + file.read(min(SAMPLE_BYTES, stop - start)))
    return digest.hexdigest()[:32]
