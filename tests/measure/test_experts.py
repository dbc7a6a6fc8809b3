"""What is said of an MoE's routing, where a GPU's kernels do it out of vLLM's sight."""

import os
from types import SimpleNamespace

import pytest
import torch
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
    RoutingSimulator,
    RoutingSimulatorRouter,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from kvfill.measure.comparison.probes import Probe, Routing
from kvfill.measure.engines.compat import APPLY_EXPERTS
from kvfill.measure.engines.flags import ROUTING_VARIABLE, EngineFlags
from kvfill.measure.engines.provenance import describe_device
from tests.support.hooked import hooked
from tests.support.installed import LATEST


def experts_layer(router, is_monolithic=False):
    """vLLM's own class, with no weights."""
    layer = MoERunner.__new__(MoERunner)
    torch.nn.Module.__init__(layer)
    layer.router = router
    layer.routed_experts = SimpleNamespace(
        quant_method=SimpleNamespace(is_monolithic=is_monolithic)
    )
    return layer


@pytest.mark.parametrize(
    ("kernel", "is_forced"), [("modular", True), ("monolithic", LATEST), ("mega", False)]
)
def test_routing_is_called_forced_only_where_the_kernel_obeys(kernel, is_forced, monkeypatch):
    monkeypatch.setenv(ROUTING_VARIABLE, "uniform_random")
    router = RoutingSimulatorRouter.__new__(RoutingSimulatorRouter)
    layer = torch.nn.Module() if kernel == "mega" else experts_layer(router, kernel == "monolithic")
    compilation = SimpleNamespace(static_forward_context={"experts": layer}, cudagraph_mode=None)
    config = SimpleNamespace(compilation_config=compilation, speculative_config=None)
    forced = describe_device(torch.device("cpu"), config).forced_routing
    assert forced == ("uniform_random" if is_forced else None)


def routing_seen(*answers):
    """Each answer is the experts that the router chooses in one step, or what it raises."""
    remaining = iter(answers)

    def select_experts(hidden_states, router_logits, input_ids):
        if isinstance(answer := next(remaining), Exception):
            raise answer
        return None, torch.tensor(answer)

    layer = experts_layer(SimpleNamespace(select_experts=select_experts))
    layer.compute_logits = print
    setattr(layer, APPLY_EXPERTS, lambda **inputs: "output")
    with hooked(layer, lambda: Probe(is_moe=True)) as found:
        outputs = {getattr(layer, APPLY_EXPERTS)(router_logits=None) for _ in answers}
    assert outputs == {"output"}
    return found[0].routing


def test_padding_is_no_expert():
    assert routing_seen([[3, 5], [3, 7], [-1, -1], [-1, -1]]) == [Routing(3, 2)]


def test_a_router_that_cannot_be_asked_leaves_the_experts_uncounted_and_the_engine_alive():
    assert routing_seen([[3, 5]], NotImplementedError(), [[3, 5]]) == []


@pytest.fixture
def simulated_router(tiny, monkeypatch):
    """Of 128 experts, 8 for each token, in a process that kvfill has prepared."""
    monkeypatch.setattr(os, "environ", os.environ | {ROUTING_VARIABLE: "uniform_random"})
    monkeypatch.setattr(os, "getenv", os.environ.get)
    strategies = dict(RoutingSimulator._routing_strategies)
    monkeypatch.setattr(RoutingSimulator, "_routing_strategies", strategies)
    torch.manual_seed(0)
    EngineFlags(str(tiny("moe")), ["--load-format", "dummy"])
    return create_fused_moe_router(top_k=8, global_num_experts=128)


def padded_to(rows, tokens):
    context = ForwardContext.__new__(ForwardContext)
    context.is_padding = torch.arange(rows) >= tokens
    return override_forward_context(context)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_forced_routing_gives_a_graphs_padding_no_expert(dtype, simulated_router):
    with padded_to(8, tokens=5):
        _, experts = simulated_router.select_experts(torch.ones(8, 4), torch.ones(8, 128), dtype)
    assert (experts.dtype, experts[5:].unique().tolist()) == (dtype, [-1])
    assert (experts[:5] >= 0).all()
    assert 25 < len(experts[:5].unique()) <= 40


@pytest.mark.latest_only
def test_a_kernel_that_routes_by_itself_finds_no_new_expert_in_the_padding(simulated_router):
    with padded_to(16, tokens=9):
        chosen = simulated_router.prepare_monolithic_logits(torch.ones(16, 128)).topk(8).indices
    assert len(chosen.unique()) == len(chosen[:9].unique()) > 8
