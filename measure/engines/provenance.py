"""What a result was measured on, as the engine and its workers report it."""

from __future__ import annotations

import os
import platform
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
import vllm
from vllm import envs

import kvfill
from kvfill.core.vllm.realism import has_dummy_weights
from kvfill.measure.backend import EngineInfo
from kvfill.measure.engines.compat import obeys_forced_routing
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.graphs import GraphLimit, graph_limit
from kvfill.measure.results.models import Provenance

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig
    from vllm.v1.worker.worker_base import WorkerBase


class WorkerInfo(NamedTuple):
    accelerator: str | None
    attention_backends: set[str]
    cuda_graph_mode: str  # A worker lowers it to what its attention backends support.
    graph_limit: GraphLimit | None = None
    uuid: str | None = None  # of its GPU
    forced_routing: str | None = None


def engine_info(
    config: VllmConfig, flags: EngineFlags, token_budget: int, drafts: int
) -> EngineInfo:
    model = config.model_config
    if model.max_model_len < flags.model_config.max_model_len:
        source = "what the KV cache can hold"
    else:
        source = "--max-model-len" if (flags.args.max_model_len or 0) > 0 else "the model"
    return EngineInfo(
        max_model_len=model.max_model_len,
        max_model_len_source=source,
        vocab_size=model.get_vocab_size(),
        seed=model.seed or 0,
        max_num_batched_tokens=token_budget,
        num_speculative_tokens=drafts,
        is_moe=model.is_moe,
        is_on_gpu=config.device_config.device_type != "cpu",
    )


def describe_engine(
    config: VllmConfig,
    flags: EngineFlags,
    info: EngineInfo,
    workers: Sequence[WorkerInfo],
    kv_cache_tokens: int | None,
) -> Provenance:
    parallel, cache_dtype = config.parallel_config, config.cache_config.cache_dtype
    dtype = str(config.model_config.dtype).removeprefix("torch.")
    backends = sorted({name for worker in workers for name in worker.attention_backends})
    words, note = flags.serve_args(info.max_model_len)
    return Provenance(
        model=flags.model,
        engine_flags=shlex.join(flags.shown),
        dtype=dtype,
        seed=config.model_config.seed,
        hardware=hardware(workers),
        kvfill=kvfill.__version__,
        vllm=vllm.__version__,
        torch=str(torch.__version__),
        python=platform.python_version(),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        devices=len(workers),
        tensor_parallel_size=parallel.tensor_parallel_size,
        pipeline_parallel_size=parallel.pipeline_parallel_size,
        data_parallel_size=parallel.data_parallel_size,
        decode_context_parallel_size=parallel.decode_context_parallel_size,
        expert_parallel=parallel.enable_expert_parallel,
        max_model_len=info.max_model_len,
        kv_cache_tokens=kv_cache_tokens,
        kv_cache_dtype=dtype if cache_dtype == "auto" else cache_dtype,
        attention_backend="+".join(backends) or None,
        cuda_graph_mode=workers[0].cuda_graph_mode,
        async_scheduling=bool(config.scheduler_config.async_scheduling),
        num_speculative_tokens=info.num_speculative_tokens,
        forced_acceptance_length=forced_acceptance_length(config.speculative_config),
        forced_routing=next(filter(None, (worker.forced_routing for worker in workers)), None),
        has_experts=info.is_moe,
        dummy_weights=has_dummy_weights(config),
        serve_args=words,
        serve_note=note,
    )


def describe_worker(worker: WorkerBase) -> WorkerInfo:
    return describe_device(worker.device, worker.vllm_config)


def describe_device(device: torch.device, config: VllmConfig) -> WorkerInfo:
    """`config` is the worker's own."""
    compilation = config.compilation_config
    accelerator, is_gpu = None if device.type == "cpu" else device.type, device.type == "cuda"
    routing = envs.VLLM_MOE_ROUTING_SIMULATION_STRATEGY
    return WorkerInfo(
        accelerator=torch.cuda.get_device_name(device) if is_gpu else accelerator,
        attention_backends={
            layer.get_attn_backend().get_name()
            for layer in compilation.static_forward_context.values()
            if hasattr(layer, "get_attn_backend")
        },
        cuda_graph_mode=str(compilation.cudagraph_mode),
        graph_limit=graph_limit(config),
        uuid=str(torch.cuda.get_device_properties(device).uuid) if is_gpu else None,
        forced_routing=routing if routing and obeys_forced_routing(config) else None,
    )


def hardware(workers: Sequence[WorkerInfo]) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu = f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    used = Counter(worker.accelerator for worker in workers if worker.accelerator)
    return "; ".join([*(f"{count} x {name}" for name, count in used.items()), cpu])


def forced_acceptance_length(speculation: SpeculativeConfig | None) -> float | None:
    """vLLM turns a forced length into the chance that each draft, and all before it, pass."""
    if speculation is None or speculation.rejection_sample_method != "synthetic":
        return None
    return 1 + float(sum(speculation.synthetic_acceptance_rates))
