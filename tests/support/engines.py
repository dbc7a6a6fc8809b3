"""Flags for test engines, and what engine tests run on them."""

import json

import pytest
import torch

from tests.support.installed import HAS_GPU, INTERPRETED
from tests.support.processes import in_process

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3})
# Even with a cache of fixed size, vLLM refuses to start unless this share of a GPU is free.
SHARE = ["--gpu-memory-utilization", "0.1"] * HAS_GPU
SMALL = ["--enforce-eager", "--kv-cache-memory-bytes", "64M", "--no-enable-prefix-caching", *SHARE]
SMOLLM_FLAGS = [
    *("--enforce-eager", "--dtype", "float32", "--max-model-len", "2200"),
    *("--kv-cache-memory-bytes", "512M", *SHARE),
]
FP8 = ["--kv-cache-dtype", "fp8"]
NEEDS_FP8 = pytest.mark.skipif(
    INTERPRETED
    or (torch.backends.cpu.get_cpu_capability() != "AVX512" and not torch.cuda.is_available()),
    reason="on a CPU, an fp8 cache needs the CPU build and AVX-512",
)


def flags_for(name, *more):
    # The CPU kernels of these models take only bfloat16.
    bf16 = name in ("mla", "conv-hybrid", "linear-attention-hybrid")
    return [*SMALL, "--dtype", "bfloat16" if bf16 else "float32", "--block-size", "32", *more]


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps({"prompt_token_ids": each}) + "\n" for each in prompts))
    return path


def runs(model, flags, jobs, output_len=8):
    """One engine, and a timing `Run` for each (strategy, prompts)."""
    from tests.support.driver import started

    with started(model, flags) as engine:
        return [engine.run(strategy, prompts, output_len) for strategy, prompts in jobs]


def record_and_run(model, flags, prompts, path, others, output_len):
    """One engine records, and then runs a real prefill, the replay and each other strategy."""
    from tests.support.driver import started

    with started(model, flags) as engine:
        strategies = "prefill", engine.record(prompts, path), *others
        return [engine.run(strategy, prompts, output_len) for strategy in strategies]


def assert_replay_equals_prefill(
    model, flags, prompts, tmp_path, others=("constant", "random"), output_len=8, run=record_and_run
):
    done = in_process(run, model, flags, prompts, tmp_path / "recording", others, output_len)
    real, replayed, *synthetic = done
    assert real.prefilled_tokens == sum(len(prompt) - 1 for prompt in prompts)
    assert replayed.token_ids == real.token_ids
    assert (replayed.prefilled_tokens, replayed.fidelities) == (0, {"exact"})
    for each in synthetic:
        assert (each.prefilled_tokens, each.fidelities) == (0, {"synthetic"})
        assert each.token_ids != real.token_ids
    return done


def generate(model, extra, prompts, **engine):
    """Through vLLM's own `LLM` and the public connector: tokens, cached tokens and receipts."""
    from vllm import LLM, SamplingParams

    transfer = {"kv_connector": "KVFillConnector", "kv_role": "kv_both"}
    defaults = {"enforce_eager": True, "dtype": "float32", "kv_cache_memory_bytes": 256 << 20}
    defaults |= {"gpu_memory_utilization": 0.1} if HAS_GPU else {}
    llm = LLM(
        str(model),
        kv_transfer_config=transfer | {"kv_connector_extra_config": extra},
        **defaults | engine,
    )
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, detokenize=False),
    )
    return [
        (list(each.outputs[0].token_ids), each.num_cached_tokens, each.kv_transfer_params["kvfill"])
        for each in outputs
    ]
