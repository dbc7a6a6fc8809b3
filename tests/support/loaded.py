"""vLLM's own model, as its loader leaves it, and its planner's KV groups. No engine is started."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core import kv_cache_utils
from vllm.v1.worker.gpu import attn_utils

from tests.support.fixtures import CONFIGS


def loaded(name, changes=None, build=get_model, **flags):
    """What a worker holds of a tiny model, with weights of two bytes. Call it in a child."""
    fields = json.loads((CONFIGS / f"{name}.json").read_text()) | (changes or {})
    flags = {"dtype": "bfloat16", "block_size": 32, "enable_prefix_caching": False} | flags
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        config = EngineArgs(
            folder, skip_tokenizer_init=True, load_format="dummy", enforce_eager=True, **flags
        ).create_engine_config()
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                store = f"file://{tempfile.mkdtemp()}/store"
                distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            distributed.destroy_model_parallel()  # Only a model with experts has their group.
            distributed.initialize_model_parallel(backend="gloo")
            model = build(vllm_config=config)
            groups = SimpleNamespace(kv_cache_groups=_groups(config))
    return SimpleNamespace(
        vllm_config=config,
        device=torch.device("cpu"),
        get_model=lambda: model,
        get_draft_model=lambda: None,
        model_runner=SimpleNamespace(kv_cache_config=groups),
    )


def unprepared(vllm_config):
    """For a model whose weights only another device's kernels can take."""
    with set_default_torch_dtype(vllm_config.model_config.dtype):
        return initialize_model(vllm_config)


def allow_sparse_attention():
    """The CPU has no such kernel, so its dense one is built in that place, and never run."""
    choose = current_platform.get_attn_backend_cls

    def dense(backend, attn_selector_config, **more):
        path = choose(backend, attn_selector_config._replace(use_sparse=False), **more)
        impl = resolve_obj_by_qualname(path).get_impl_cls()
        accepted = impl.__init__
        impl.is_sparse, impl.supports_dense_mha_prefill = True, False
        impl.__init__ = lambda *args, topk_indices_buffer=None, index_group_builder=None, **rest: (
            accepted(*args, **rest)
        )
        return path

    current_platform.get_attn_backend_cls = dense


def _groups(config):
    current_platform.update_block_size_for_backend(config)
    config.cache_config.kv_cache_layout = "BLHNC"
    if hasattr(attn_utils, "get_kv_cache_spec"):
        return kv_cache_utils.get_kv_cache_groups(config, attn_utils.get_kv_cache_spec(config))
    from vllm.v1.core.kv_cache_planning import get_kv_cache_groups

    return get_kv_cache_groups(config, attn_utils.get_kv_cache_layer_configs(config))
