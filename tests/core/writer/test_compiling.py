"""The Triton kernels, through Triton's own launch path and compiler, for an H100 that is absent."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from vllm.utils import jit_monitor

from kvfill.core.writer import TokenLayout, bus, gpu_kernel, gpu_moves, trials
from tests.support.transfers import random_moves, random_step

LAYOUTS = [
    TokenLayout(8, 16, 256, torch.bfloat16, pairs=64),
    TokenLayout(1, 64, 576, torch.float8_e4m3fn, first=512, pairs=32, halves=False),
    TokenLayout(2, 544, 512, torch.float16, pairs=32),
    TokenLayout(2, 16, 128, torch.float32),
]


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """Each launch's compiled kernel. vLLM's JIT monitor is armed, and raises on a compile."""
    kernels = []
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    launch = property(lambda kernel: lambda *arguments: kernels.append(kernel))
    monkeypatch.setattr(triton.compiler.CompiledKernel, "run", launch)
    monkeypatch.setattr(triton.compiler.CompiledKernel, "launch_metadata", lambda *_: None)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", None)
    monkeypatch.setattr(jit_monitor, "HAS_TRITON", True)
    monkeypatch.setattr(jit_monitor, "_mode", "error")
    jit_monitor._setup_triton_jit_hook()
    # A kernel that is never run writes nothing, so only the trials' compiling counts here.
    monkeypatch.setattr(trials, "MODULE_PREFIXES", {"cpu": "gpu"})
    monkeypatch.setattr(trials, "_expect_same", lambda written, expected: None)
    yield kernels
    for kernel in (gpu_kernel.copy_pages, gpu_moves.move_tokens):
        kernel.device_caches.clear()


def assert_compiled_once_with_128_bit_accesses(kernels):
    assert len(kernels) > 3
    (kernel,) = set(kernels)
    assert kernel.asm["cubin"]
    assert ".target sm_90" in kernel.asm["ptx"]
    assert "ld.global.v4.b32" in kernel.asm["ptx"]
    assert "st.global.v4.b32" in kernel.asm["ptx"]
    return kernel.asm["ptx"]


def test_the_copying_kernel_compiles_at_start_up_alone_and_unseen_by_the_monitor(launched):
    write = trials.proven_kernel.__wrapped__(bus.HOST)
    for seed in range(20):
        write(random_step(seed)[1])
    assert_compiled_once_with_128_bit_accesses(launched)


@pytest.mark.parametrize("layout", LAYOUTS, ids=["llama", "mla", "partial", "no rotary"])
def test_the_stitching_kernel_does_so_too(layout, launched):
    move = trials.proven_mover.__wrapped__(bus.HOST, layout)
    for seed in range(3):
        move(random_moves(seed, layout)[1])
    ptx = assert_compiled_once_with_128_bit_accesses(launched)
    assert "st.global.b8" not in ptx
    assert "st.global.b16" not in ptx


def test_the_monitor_still_sees_a_compile_after_start_up(launched):
    with gpu_kernel.starting_up():
        pass
    with pytest.raises(RuntimeError, match="during inference: move_tokens"):
        gpu_moves.move(random_moves(0, LAYOUTS[-1])[1])
