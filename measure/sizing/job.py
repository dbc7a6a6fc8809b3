"""A sizing, from its config to its result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias, cast

from kvfill.errors import KVFillError
from kvfill.measure.backend import SEARCHED_BATCH, TrafficBackend
from kvfill.measure.deployments.choice import deployment_of
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.trace import read_requests_of
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.sizing.calibration import STEPS
from kvfill.measure.sizing.config import SizeConfig
from kvfill.measure.sizing.result import PoolRole, SizeProvenance, SizeResult
from kvfill.measure.sizing.sizer import Sizer
from kvfill.measure.sizing.split import split_of
from kvfill.measure.sizing.traffic import CACHE_WARM_UP, Traffic, log_of
from kvfill.measure.sizing.words import traffic_in_words

SETTINGS = {
    *("percentile", "percentile_of", "router", "replicas", "rate", "window"),
    "price_per_gpu_hour",
}
SizerMaker: TypeAlias = Callable[[OnProgress], Sizer]


def run_size(config: SizeConfig, on_progress: OnProgress) -> SizeResult:
    with _sizers_of(config, on_progress) as makers:
        if len(makers) == 1:
            return next(iter(makers.values()))(on_progress).run()
        pools: dict[PoolRole, SizeResult] = {}

        def with_both_pools(role: PoolRole, progress: Progress) -> None:
            if isinstance(progress.result, SizeResult):
                pools[role] = progress.result
                progress = replace(progress, result=split_of(pools))
            on_progress(progress)

        for role, make in makers.items():
            on_progress(Progress(f"Sizing the {role} pool"))
            make(partial(with_both_pools, role)).run()
        return split_of(pools)


@contextmanager
def sizer_of(config: SizeConfig, on_progress: OnProgress) -> Iterator[Sizer]:
    """Of one pool."""
    with _sizers_of(config, on_progress) as makers:
        yield next(iter(makers.values()))(on_progress)


@contextmanager
def _sizers_of(config: SizeConfig, on_progress: OnProgress) -> Iterator[dict[PoolRole, SizerMaker]]:
    """One server is a replica of each pool in turn."""

    def say(message: str) -> None:
        on_progress(Progress(message))

    file = read_prompt_file(Path(config.prompts), config, config.count, CACHE_WARM_UP)
    # A trace needs no tokenizer, so its faults show before vLLM is imported or a server is asked.
    deployment = None if file.is_trace else deployment_of(config, on_progress, for_traffic=True)
    tokenize, configs = deployment.tokenize if deployment else None, config.of_pools()
    output_len = config.output_len or (None if config.max_tpot_ms else 1)
    trace = read_requests_of(file, tokenize, say, config.rate, output_len, "decode" not in configs)
    logs = {role: log_of(trace, its) for role, its in configs.items()}
    del trace  # It may be most of the memory.
    traffics = {role: Traffic(log, configs[role]) for role, log in logs.items()}
    deployment = deployment or deployment_of(config, on_progress, for_traffic=True)
    largest_batch = min(max(each.most_in_flight for each in traffics.values()), SEARCHED_BATCH)
    with deployment.open(largest_batch) as (backend, fill, described):
        if config.price_per_gpu_hour and not described.devices:
            raise KVFillError("a cost needs the number of the server's GPUs: give --devices")
        info = backend.info
        workload = fill.workload(info, STEPS * (1 + info.num_speculative_tokens))

        def make(role: PoolRole, on_progress: OnProgress) -> Sizer:
            log, traffic = logs[role], traffics[role]
            if (log.arrivals["prompt_len"] + log.arrivals["output_len"]).max() > info.max_model_len:
                traffic = Traffic(log, configs[role], info.max_model_len)
            provenance = SizeProvenance(
                **described.model_dump(),
                **config.model_dump(include=SETTINGS),
                role=role,
                max_tpot_ms=None if role == "prefill" else config.max_tpot_ms,
                max_ttft_ms=None if role == "decode" else config.max_ttft_ms,
                strategy=fill.description,
                strategy_reason=fill.reason,
                prompts=log.name,
            )
            say(traffic_in_words(traffic.summary, role))
            return Sizer(cast(TrafficBackend, backend), workload, traffic, provenance, on_progress)

        yield {role: partial(make, role) for role in configs}
