"""The engine of `make gpu-check`. Without a GPU it is eager, which rehearses the test itself."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler

import pytest
import torch

from tests.support.engines import flags_for
from tests.support.processes import ENGINE_ENVIRONMENT, in_process
from tests.support.tokens import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.very_slow]

GPU_FLAGS = [
    *("--compilation-config", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'),
    *("--attention-backend", "TRITON_ATTN", "--max-num-seqs", "8"),
    *("--gpu-memory-utilization", "0.1"),
]
# Replay's options that keep the recording on the device, in pinned memory, and in its files.
PLACEMENTS = [{}, {"bank_mib": 0}, {"bank_mib": 0, "pinned_mib": 0}]
PASSAGES = [prompt_of(101, seed) for seed in range(3)]
# Whole blocks, and the token that the engine decodes.
CONTEXT = 1024 + 1


def state_of(worker):
    from vllm.utils import gpu_sync_debug, jit_monitor

    graphs = worker.vllm_config.compilation_config.cudagraph_mode.name
    return graphs, gpu_sync_debug._sync_check_enabled, jit_monitor.is_active()


def run_engine(model, flags, path):
    from vllm.utils import jit_monitor

    from kvfill.log import WarningCollector
    from tests.support.driver import started

    # vLLM's own kernels can compile late too, so the monitor only warns, and ours are looked for.
    warnings, compiles = WarningCollector(), BufferingHandler(1 << 20)
    jit_monitor.logger.addHandler(compiles)
    with started(model, flags) as engine:
        replay = engine.record(PASSAGES, path)
        replays = [replay | options for options in PLACEMENTS]
        runs = [engine.run(each, PASSAGES) for each in ("prefill", "random", *replays)]
        prompt = prompt_of(CONTEXT - 101, 9) + PASSAGES[1]
        block = engine.config.cache_config.block_size
        columns = range((CONTEXT - 65) // block, (CONTEXT - 1) // block)
        choices = "prefill", *(each | {"on_miss": "stitch"} for each in replays)
        blocks = [engine.blocks_after(choice, prompt, columns) for choice in choices]
        said = [*warnings.messages, *(record.getMessage() for record in compiles.buffer)]
        return runs, blocks, engine.on_workers(state_of)[0], said


def test_replay_and_stitching_in_an_engine_with_cuda_graphs(tiny, tmp_path, monkeypatch):
    flags = flags_for("llama")
    if torch.cuda.is_available():
        # In a new process, since vLLM reads the first of these as it is imported.
        for name, value in {"VLLM_GPU_SYNC_CHECK": "error", **ENGINE_ENVIRONMENT}.items():
            monkeypatch.setenv(name, value)
        flags = [*(flag for flag in flags if flag != "--enforce-eager"), *GPU_FLAGS]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            done = pool.submit(run_engine, tiny("llama"), flags, tmp_path).result()
        assert done[2] == ("FULL_DECODE_ONLY", True, True)
    else:
        done = in_process(run_engine, tiny("llama"), flags, tmp_path)
    (real, random, *replayed), (computed, *stitched), _, warnings = done

    for fault in ("Falling back", "unrotated", "copy_pages", "move_tokens"):
        assert not [each for each in warnings if fault in each]
    assert random.token_ids != real.token_ids, "the output must depend on the cache"
    for run in replayed:
        assert (run.token_ids, run.prefilled_tokens) == (real.token_ids, 0)
    # Only the first layer's KV depends on nothing but a token and its position.
    (first,) = (name for name in computed if name.startswith("model.layers.0."))
    for blocks in stitched:
        assert (blocks[first] - computed[first]).abs().max() <= 0.002 * computed[first].abs().max()
