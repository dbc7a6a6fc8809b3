"""vLLM's own choice of a CUDA graph for a step, on a machine that can capture none."""

from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import cudagraph_utils

from tests.support.installed import LATEST

RUNNERS = ["V2", *["V1"] * bool(find_spec("vllm.v1.cudagraph_dispatcher"))]
SIZES = (
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
)


def give_graphs(config, mode="FULL_AND_PIECEWISE", **sizes):
    """Has vLLM work out the sizes again, as it does for a GPU."""
    compilation = config.compilation_config
    config.model_config.enforce_eager = False
    compilation.cudagraph_mode = CUDAGraphMode[mode]
    for name in SIZES:
        if hasattr(compilation, name):
            setattr(compilation, name, sizes.pop(name, None))
    assert not sizes
    config._set_cudagraph_sizes()


def dispatcher_of(config, runner="V2"):
    """A function from a decode step's number of requests to what vLLM would run it with."""
    compilation, per_request = config.compilation_config, config.uniform_decode_query_len
    mode = compilation.cudagraph_mode
    if runner == "V1":
        from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

        with patch.object(type(compilation), "is_attention_compiled_piecewise", lambda self: True):
            if mode.decode_mode() == CUDAGraphMode.FULL and per_request > 1:
                compilation.adjust_cudagraph_sizes_for_spec_decode(per_request)
            old = CudagraphDispatcher(config)
        old.initialize_cudagraph_keys(mode, per_request)
        return lambda batch: SimpleNamespace(cg_mode=old.dispatch(batch * per_request, True)[0])

    lengths = config.get_decode_cudagraph_query_lens(per_request) if LATEST else per_request
    one_stage = SimpleNamespace(is_first_rank=True, is_last_rank=True)
    with (
        patch.object(cudagraph_utils, "get_pp_group", lambda: one_stage),
        patch.object(type(current_platform), "get_global_graph_pool", lambda self: None),
    ):
        manager = cudagraph_utils.CudaGraphManager(config, torch.device("cpu"), mode, lengths)
    manager._graphs_captured = True
    return lambda batch: manager.dispatch(batch, batch * per_request, per_request, 0)
