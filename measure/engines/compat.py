"""Every private name of vLLM that measuring touches, so that a new release is checked here."""

from __future__ import annotations

import importlib
import importlib.util
import math
from argparse import Action
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch
    from vllm.config import KVTransferConfig, ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.renderers import BaseRenderer
    from vllm.renderers.online_renderer import OnlineRenderer
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.outputs import LogprobsLists

# The method of an MoE layer in which every kernel is handed the router's logits.
APPLY_EXPERTS = "_apply_quant_method"
REJECTION_SAMPLER = "vllm.v1.sample.rejection_sampler"  # only in 0.32
# The two calls that a worker gets in a step. The second samples, and drafts.
STEP_BEGINS, STEP_ENDS = "execute_model", "sample_tokens"
# What chooses a step's graph in each model runner, and what it tests to know that it has any.
GRAPH_DISPATCHERS = (
    ("vllm.v1.worker.gpu.cudagraph_utils", "CudaGraphManager", "_graphs_captured"),
    ("vllm.v1.cudagraph_dispatcher", "CudagraphDispatcher", "keys_initialized"),  # only in 0.32
)
# The settings that fix the graphs' sizes. While one is given, only it can raise them.
GRAPH_SIZE_SETTINGS = (
    "decode_cudagraph_capture_request_sizes",
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
)


class GraphSizes(NamedTuple):
    """The largest graph of each kind, and the flag that raises it."""

    decode_requests: int
    decode_flag: str
    mixed_tokens: int
    mixed_flag: str


def engine_core_of(engine: LLMEngine) -> EngineCore:
    """Its client holds it only with VLLM_ENABLE_V1_MULTIPROCESSING off."""
    return engine.engine_core.engine_core


def logprobs_of(step: EngineCoreOutputs, index: int) -> LogprobsLists | None:
    """Those of one of a step's outputs, which has a row for each new token."""
    if not hasattr(step, "packed_logprobs"):
        return step.outputs[index].new_logprobs
    return step.packed_logprobs and step.packed_logprobs.slice_request(index)


def online_renderer(
    renderer: BaseRenderer, model_config: ModelConfig, template: Mapping[str, Any], **options: Any
) -> tuple[OnlineRenderer, tuple[Any, ...]]:
    """Also the arguments that its `preprocess_chat` needs after the messages."""
    from vllm.renderers import chat_utils
    from vllm.renderers.online_renderer import OnlineRenderer

    if hasattr(renderer, "set_chat_template_config"):
        renderer.set_chat_template_config(chat_utils.ChatTemplateConfig(**template))
        return OnlineRenderer(model_config, renderer, **options), ()
    online = OnlineRenderer(model_config, renderer, **template, **options)
    content_format = online.chat_template_content_format
    return online, (online.chat_template, content_format, online.default_chat_template_kwargs)


def with_offloading(args: EngineArgs) -> KVTransferConfig:
    """The connector that vLLM sets for --kv-offloading-size, in the place of any other."""
    from vllm.config import VllmConfig

    config = SimpleNamespace(cache_config=args, kv_transfer_config=args.kv_transfer_config)
    VllmConfig._post_init_kv_transfer_config(config)
    return config.kv_transfer_config


def towers_of(model: torch.nn.Module) -> tuple[str, ...]:
    """The paths of a multimodal model's encoders."""
    return tuple(getattr(model, "_tower_model_names", ()))


def flags_of(parser: FlexibleArgumentParser) -> dict[str, Action]:
    return dict(parser._option_string_actions)


def nvml() -> ModuleType:
    return importlib.import_module("vllm.third_party.pynvml")


def obeys_forced_routing(config: VllmConfig) -> bool:
    """Whether a worker has experts, and vLLM's simulated router would choose them.

    Mega kernels have a layer of their own, and on 0.32 a monolithic kernel does its own routing.
    """
    layers = config.compilation_config.static_forward_context.values()
    of_experts = [layer for layer in layers if hasattr(layer, APPLY_EXPERTS)]
    return bool(of_experts) and all(
        hasattr(layer.router, "prepare_monolithic_logits") or not layer.is_monolithic
        for layer in of_experts
    )


def mend_cpu_rejection_sampler() -> None:
    """On 0.32's CPU backend, drafts would be checked with uninitialised sampling settings.

    Its kernel expands them into a copy, which it drops. Its top-k also fails without any drafts.
    """
    from vllm.platforms import current_platform

    if not (current_platform.is_cpu() and importlib.util.find_spec(REJECTION_SAMPLER)):
        return
    sampler: Any = importlib.import_module(REJECTION_SAMPLER)
    constrain = sampler.apply_top_k_top_p

    def expanded(
        values: torch.Tensor,
        ends: torch.Tensor,
        total: int,
        replace_from: int = 0,
        replace_to: int = 0,
    ) -> torch.Tensor:
        counts = ends.diff(prepend=ends.new_zeros(1))
        return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)

    sampler.expand_batch_to_tokens = expanded
    sampler.apply_top_k_top_p = lambda rows, k, p: constrain(rows, k, p) if len(rows) else rows


def given_graph_flag(args: EngineArgs) -> str | None:
    for name in GRAPH_SIZE_SETTINGS:
        if getattr(args.compilation_config, name, None):
            return f"{name} in --compilation-config"
        if getattr(args, name, None):
            return f"--{name.replace('_', '-')}"
    return None


def graph_sizes(config: VllmConfig) -> GraphSizes:
    compilation, per_request = config.compilation_config, config.uniform_decode_query_len
    most_tokens = compilation.max_cudagraph_capture_size
    most_requests = config.scheduler_config.max_num_seqs
    if hasattr(compilation, "decode_cudagraph_capture_request_sizes"):
        most_tokens = min(most_tokens, compilation.max_decode_cudagraph_capture_tokens or math.inf)
        requests = max(compilation.decode_cudagraph_capture_request_sizes or [0])
        return GraphSizes(
            min(requests, most_tokens // per_request, most_requests),
            "-cc.max_decode_cudagraph_capture_requests",
            max(compilation.prefill_cudagraph_capture_token_sizes or [0]),
            "-cc.max_prefill_cudagraph_capture_tokens",
        )
    # 0.32 has one list of token counts, and rounds each up to whole requests.
    counts = (math.ceil(tokens / per_request) for tokens in compilation.cudagraph_capture_sizes)
    limit, flag = min(most_tokens // per_request, most_requests), "--max-cudagraph-capture-size"
    return GraphSizes(max((n for n in counts if n <= limit), default=0), flag, most_tokens, flag)


@contextmanager
def without_cuda_graphs() -> Iterator[None]:
    """Every step of this process then runs as one does that is past the largest graph.

    So do a drafter's, whose graphs expect the padding of its target's.
    """
    with ExitStack() as restore:
        for module, name, has_graphs in GRAPH_DISPATCHERS:
            if importlib.util.find_spec(module):
                dispatcher = getattr(importlib.import_module(module), name)
                eager = _finding_no_graph(dispatcher.dispatch, has_graphs)
                restore.enter_context(replaced(dispatcher, "dispatch", eager))
        yield


def _finding_no_graph(dispatch: Callable[..., Any], has_graphs: str) -> Callable[..., Any]:
    def eager(dispatcher: object, *args: Any, **kwargs: Any) -> Any:
        with replaced(dispatcher, has_graphs, False):
            return dispatch(dispatcher, *args, **kwargs)

    return eager


@contextmanager
def uncompiled(model: torch.nn.Module) -> Iterator[None]:
    """The model then runs its Python, and not what torch.compile made of it."""
    with ExitStack() as restore:
        for module in model.modules():
            if hasattr(module, "do_not_compile"):
                restore.enter_context(replaced(module, "do_not_compile", True))
        yield


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
