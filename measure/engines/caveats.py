"""Caveats about how the engine ran."""

from kvfill.measure.caveats import Kind


class EngineKind(Kind):
    UNTESTED_VLLM = "{notice}"
    FORCED_ACCEPTANCE = (
        "vLLM forces an acceptance length of {length:.3g}, whatever the cache holds."
    )
    FORCED_ROUTING = "vLLM forces the routing to experts ({routing}), whatever the cache holds."
    MEANINGLESS_ROUTING = (
        "With dummy weights the routing to experts is meaningless, and so is the time spent in "
        "them. On a GPU, VLLM_MOE_ROUTING_SIMULATION_STRATEGY=uniform_random spreads it evenly, "
        "unless the experts' kernel does its own routing."
    )
    EVEN_ROUTING = (
        "With dummy weights the model's routing to experts is meaningless, so tokens were spread "
        "over them evenly. Real traffic is less even. VLLM_MOE_ROUTING_SIMULATION_STRATEGY "
        "chooses otherwise, and turns this off if it is empty."
    )
    PAST_CUDA_GRAPHS = (
        "the batch is past the largest CUDA graph, which holds {largest}, so its steps are "
        "launched kernel by kernel, and can be far slower: raise {flag}"
    )
    EXPERTS_UNCOUNTED = (
        "Experts were not counted: this model's layers choose them out of the probe's sight."
    )
    LOGITS_UNCHECKED = (
        "Logits were not checked: this engine computes them out of the probe's sight."
    )
