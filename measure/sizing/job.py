"""A sizing, from its config to its result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from kvfill.errors import KVFillError
from kvfill.measure.backend import SEARCHED_BATCH, TrafficBackend
from kvfill.measure.deployments.choice import deployment_of
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.trace import read_requests_of
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.sizing.calibration import OUTPUT_LEN
from kvfill.measure.sizing.config import SizeConfig
from kvfill.measure.sizing.report import window_in_words
from kvfill.measure.sizing.result import SizeProvenance, SizeResult
from kvfill.measure.sizing.sizer import Sizer
from kvfill.measure.sizing.traffic import Traffic

SETTINGS = {"max_tpot_ms", "percentile", "rate", "window", "price_per_gpu_hour"}


def run_size(config: SizeConfig, on_progress: OnProgress) -> SizeResult:
    with sizer_of(config, on_progress) as sizer:
        return sizer.run()


@contextmanager
def sizer_of(config: SizeConfig, on_progress: OnProgress) -> Iterator[Sizer]:
    def say(message: str) -> None:
        on_progress(Progress(message))

    file = read_prompt_file(Path(config.prompts), config, config.count)
    # A trace needs no tokenizer, so its faults show before vLLM is imported or a server is asked.
    deployment = None if file.is_trace else deployment_of(config, on_progress, for_traffic=True)
    tokenize = deployment.tokenize if deployment else None
    trace = read_requests_of(file, tokenize, say, config.rate, config.output_len)
    traffic = Traffic(trace, config)
    deployment = deployment or deployment_of(config, on_progress, for_traffic=True)
    largest_batch = min(traffic.summary.peak_requests, SEARCHED_BATCH)
    with deployment.open(largest_batch) as (backend, fill, described):
        if config.price_per_gpu_hour and not described.devices:
            raise KVFillError("a cost needs the number of the server's GPUs: give --devices")
        longest = (trace.requests["prompt_len"] + trace.requests["output_len"]).max()
        if longest > backend.info.max_model_len:
            traffic = Traffic(trace, config, backend.info.max_model_len)
        say(window_in_words(traffic.summary))
        provenance = SizeProvenance(
            **described.model_dump(),
            **config.model_dump(include=SETTINGS),
            strategy=fill.description,
            strategy_reason=fill.reason,
            prompts=trace.name,
        )
        workload = fill.workload(backend.info, OUTPUT_LEN)
        yield Sizer(cast(TrafficBackend, backend), workload, traffic, provenance, on_progress)
