"""vLLM's CPU platform, kept as close to a GPU's behaviour as the interpreter allows."""

import sys
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_interpreted.interpreter import patch_interpreter

TRITON_KERNEL_BLOCK_SIZE = 16
MAMBA_OPS = "vllm.model_executor.layers.mamba.ops."

patch_interpreter()
# The environment holds only the AVX2 build of vLLM's CPU ops.
for feature in ("avx512", "avx512_bf16", "amx_tile", "amx_fp16"):
    setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)
# What the launchers of the GPU's kernels ask of torch.
vars(torch.accelerator)["device_index"] = lambda index: nullcontext()
vars(torch.cuda)["get_device_capability"] = lambda device=None: (9, 0)


class InterpretedPlatform(CpuPlatform):  # type: ignore[misc]
    def is_cpu(self) -> bool:
        """Mamba's ops get the GPU's kernels: the CPU's keep no checkpoints for prefix caching."""
        return not sys._getframe(1).f_globals["__name__"].startswith(MAMBA_OPS)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        scheduler_config = vllm_config.scheduler_config
        as_on_a_gpu = scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        scheduler_config.async_scheduling = as_on_a_gpu
        # There is nothing to compile, and with two pipeline stages the warm-up hangs.
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_interpreted.expert_parallel.Communicator"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, *args: Any, **kwargs: Any) -> Any:
        # Every worker comes by here. The top-k kernel needs a loop index that is a tensor, and the
        # interpreter's is an int, so vLLM's torch version stands in.
        # So it does for the CPU's own op, which the borrowed library is too old to have.
        sampler = vars(import_module("vllm.v1.sample.ops.topk_topp_sampler"))
        sampler.update(HAS_TRITON=False, apply_top_k_top_p_cpu=sampler["apply_top_k_top_p_pytorch"])
        if selected_backend != AttentionBackendEnum.TRITON_ATTN:
            return super().get_attn_backend_cls(selected_backend, *args, **kwargs)
        # With one kernel block size, as FlashMLA has, vLLM splits every larger block.
        selected_backend.get_class().get_supported_kernel_block_sizes = staticmethod(
            lambda kv_cache_spec=None: [TRITON_KERNEL_BLOCK_SIZE]
        )
        return selected_backend.get_path()
