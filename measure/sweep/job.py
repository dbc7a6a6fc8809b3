"""A sweep, from its config to its result."""

from pathlib import Path

from kvfill.measure.backend import SEARCHED_BATCH, Backend
from kvfill.measure.deployments.choice import deployment_of
from kvfill.measure.explain.caveats import ExplanationKind
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.steady_mix import read_requests
from kvfill.measure.inputs.workload import Workload, longest_context
from kvfill.measure.progress import OnProgress
from kvfill.measure.sweep.config import BenchConfig
from kvfill.measure.sweep.explaining import Explain
from kvfill.measure.sweep.grid import Sweep
from kvfill.measure.sweep.result import BenchProvenance, BenchResult

SETTINGS = {"output_len", "repeats", "precision", "max_tpot_ms", "percentile"}


def run_bench(config: BenchConfig, on_progress: OnProgress) -> BenchResult:
    file = requests = None
    if config.prompts is not None:
        file = read_prompt_file(Path(config.prompts), config, config.count)
    deployment = deployment_of(config, on_progress, explains=config.explain)
    if file:
        requests = read_requests(file, deployment.tokenize, on_progress)
    largest_batch = max(*config.batches, SEARCHED_BATCH if config.max_tpot_ms else 0)
    with deployment.open(largest_batch) as (backend, fill, described):
        usual_tail = fill.tail_for(requests.prompts if requests else None)
        tail = backend.uncached_prompt_tokens = config.uncached_prompt_tokens or usual_tail
        provenance = BenchProvenance(
            **described.model_dump(),
            **config.model_dump(include=SETTINGS),
            strategy=fill.description,
            strategy_reason=fill.reason,
            uncached_prompt_tokens=tail,
        )
        longest = longest_context(backend.info, config.output_len)
        kv_is_real = fill.may_prefill or fill.texts is not None
        traffic = requests.mix(longest, kv_is_real, bool(usual_tail)) if requests else None
        workload = fill.workload(backend.info, config.output_len, traffic, tail)
        explain = _explainer(config, backend, workload) if config.explain else None
        return Sweep(backend, workload, config, provenance, on_progress, explain).run()


def _explainer(config: BenchConfig, backend: Backend, workload: Workload) -> Explain | None:
    if config.url is not None:
        ExplanationKind.NO_ACCESS_TO_EXPLAIN.warn(why="--url reaches only a server's front end")
        return None
    from kvfill.measure.engines.local.engine import InProcessEngine
    from kvfill.measure.explain.explainer import Explainer

    if isinstance(backend, InProcessEngine):
        return Explainer(backend, workload)
    why = "data-parallel ranks are measured through a server. Explain one rank by itself"
    ExplanationKind.NO_ACCESS_TO_EXPLAIN.warn(why=why)
    return None
