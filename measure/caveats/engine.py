"""Caveats about how the engine ran."""

from kvfill.measure.caveats import Kind


class EngineKind(Kind):
    FORCED_ACCEPTANCE = (
        "vLLM forces an acceptance length of {length:.3g}, whatever the cache holds."
    )
    FORCED_ROUTING = "vLLM forces the routing to experts ({routing}), whatever the cache holds."
    MEANINGLESS_ROUTING = (
        "With dummy weights the routing to experts is meaningless, and so is the time spent in "
        "them. VLLM_MOE_ROUTING_SIMULATION_STRATEGY=uniform_random spreads it evenly."
    )
    EXPERTS_UNCOUNTED = (
        "Experts were not counted: CUDA graphs hide them. Run again with --enforce-eager."
    )
    LOGITS_UNCHECKED = (
        "Logits were not checked: this engine computes them out of the probe's sight."
    )
