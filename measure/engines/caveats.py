"""Caveats about how the engine ran."""

from collections.abc import Iterable

from kvfill.log import WarningCollector
from kvfill.measure.caveats import Caveat, Kind
from kvfill.measure.progress import OnProgress, Progress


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
    PREEMPTED = "{name}: {preemptions} cut the timing short."
    RESTED_GPU = (
        "the GPU rested between runs that were too short to bring it back to its power limit, so "
        "its clock may be higher than under steady load: raise --output-len"
    )
    NOT_AS_FORCED = (
        "The acceptance length is not the forced {length:.3g} at {points}: only steps that have "
        "drafts are forced, and a short run is a small sample."
    )
    ACCEPTANCE_OF_PASSAGES = (
        "Drafts were accepted as they are on the recorded passages. Your traffic's acceptance "
        "can differ: record passages of it, or force it with synthetic_acceptance_length."
    )
    UNREAL_ACCEPTANCE = (
        "TPOT and tokens/s are not those of real traffic at {points}: drafts were accepted or "
        "rejected on a context that is not real text. Use --strategy real, or force your "
        "traffic's acceptance length with vLLM's synthetic_acceptance_length."
    )
    CONNECTOR = "{warning}"  # of the connector or a strategy, in its own words
    PREFILLED = "{name}: {tokens} tokens were really prefilled."


class Announcer:
    """Turns logged warnings into caveats, and sends each as a notice when it is first seen."""

    def __init__(self, ours: WarningCollector, on_progress: OnProgress) -> None:
        self._ours, self._on_progress = ours, on_progress
        self._found: dict[str, Caveat] = {}

    def caveats(self, of_other_processes: Iterable[str] = ()) -> list[Caveat]:
        for message in [*self._ours.messages, *of_other_processes]:
            if message not in self._found:
                kind = self._ours.kinds.get(message, EngineKind.CONNECTOR.kind)
                caveat = self._found[message] = Caveat(kind=kind, message=message)
                self._on_progress(Progress(f"Warning: {message}", caveat=caveat))
        return list(self._found.values())
