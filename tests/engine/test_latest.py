"""What only the latest engine can run without a GPU: its model runner and the GPU's kernels."""

import sys
from pathlib import Path

import pytest
from torch._inductor.runtime.cache_dir_utils import cache_dir

from kvfill import plugins
from kvfill.core.recording.reader import RecordingReader
from tests.support.engines import assert_replay_equals_prefill, flags_for
from tests.support.installed import INTERPRETED
from tests.support.processes import in_process
from tests.support.reference import assert_values_are_transformers
from tests.support.tokens import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.latest_only]


def classes_in(worker):
    from vllm.platforms import current_platform

    classes = [type(current_platform), *type(worker.model_runner).__mro__]
    return [f"{each.__module__}.{each.__name__}" for each in classes]


def describe_engine(model, flags):
    from tests.support.driver import started

    with started(model, flags) as engine:
        return engine.on_workers(classes_in)[0], engine.config.scheduler_config.async_scheduling


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreted engine is held to AVX2")
def test_the_engine_shares_no_compiled_loops_with_one_of_another_vector_width():
    assert Path(cache_dir()).is_relative_to(Path(sys.prefix).resolve())


def test_the_engine_has_the_gpus_v2_runner_and_schedules_asynchronously(tiny):
    (platform, *runners), is_async = in_process(describe_engine, tiny("llama"), flags_for("llama"))
    assert (platform == "vllm_interpreted.platform.InterpretedPlatform") == INTERPRETED
    assert "vllm.v1.worker.gpu.model_runner.GPUModelRunner" in runners
    assert is_async


def test_replay_is_exact_for_a_mamba_hybrid_with_prefix_caching(tiny, tmp_path):
    """The state moves to a new block at each boundary, and the first prompt's KV ends on one."""
    flags = flags_for("mamba2-hybrid", "--enable-prefix-caching", "--block-size", "64")
    prompts = [prompt_of(65), prompt_of(63, 1)]
    assert_replay_equals_prefill(
        tiny("mamba2-hybrid"), flags, prompts, tmp_path, ["random"], output_len=4
    )


@pytest.mark.skipif(not INTERPRETED, reason="on a GPU, Triton attention takes any block size")
@pytest.mark.parametrize(
    "kv_cache_dtype", ["auto", pytest.param("int8_per_token_head", marks=pytest.mark.slow)]
)
def test_replay_is_exact_with_split_blocks(kv_cache_dtype, tiny, tmp_path):
    backend = ["--attention-backend", "TRITON_ATTN", "--kv-cache-dtype", kv_cache_dtype]
    # Its KV ends in the first of the second block's two kernel blocks.
    prompts = [prompt_of(40)]
    assert_replay_equals_prefill(
        tiny("llama"), flags_for("llama", *backend), prompts, tmp_path, ["random"], output_len=4
    )
    layers = RecordingReader(tmp_path / "recording").manifest.ranks[0].values()
    assert {layer.kernel_block_size for layer in layers} == {16}
    if kv_cache_dtype == "auto":
        assert_values_are_transformers(plugins.Recording(tmp_path / "recording"), tiny("llama"))
