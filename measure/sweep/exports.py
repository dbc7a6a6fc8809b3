"""Sweeps as the files that other tools read."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvfill.errors import KVFillError
from kvfill.measure.results.models import differing
from kvfill.measure.sweep.result import BenchResult, Point, Sweeps, by_series

VLLM_FILE = "summary.json"
DYNAMO_FILE = "decode_raw_data.json"
DYNAMO_LEAST_POINTS = 5
# How a sweep was run, which may differ between the sweeps of one deployment.
SWEEP_FIELDS = {
    "output_len",
    "repeats",
    "precision",
    "max_tpot_ms",
    "percentile",
    "seed",
    "url",
    "starts",
}


class Export(NamedTuple):
    files: dict[Path, Any]
    warnings: list[str]


def to_vllm(sweeps: Sweeps, out: Path) -> Export:
    """A folder for each context, since a frontier over several shows only the shortest."""
    files: dict[Path, list[dict[str, Any]]] = {}
    warnings = list(_inherited(sweeps))
    for series, lines in by_series(sweeps).items():
        path = out / f"{'mix' if series.mix else 'context'}-{series.context}" / VLLM_FILE
        for name, points in lines.items():
            files.setdefault(path, []).extend(_run(name, sweeps[name], each) for each in points)
    for name, result in sweeps.items():
        if not result.provenance.devices:
            warnings.append(f"{name} does not say how many devices it used; vLLM will take one.")
    if older := [path for path in out.glob(f"*/{VLLM_FILE}") if path not in files]:
        warnings.append(f"{older[0]} is not of this export, and a plot of {out} would include it.")
    return Export(files, warnings)


def _run(name: str, result: BenchResult, point: Point) -> dict[str, Any]:
    """With the names of `vllm bench serve --save-result`, for what kvfill measures too."""
    provenance = result.provenance
    pipeline, data = provenance.pipeline_parallel_size or 1, provenance.data_parallel_size or 1
    run = {
        "configuration": name,
        "model_id": provenance.model,
        "input_len": point.context,
        "output_len": provenance.output_len,
        "max_concurrency": point.batch,
        "num_prompts": point.batch,
        "output_throughput": point.tokens_per_s,
        "mean_tpot_ms": point.tpot_ms_mean,
        "median_tpot_ms": point.tpot_ms_median,
        "median_itl_ms": point.step_ms_median,
        "p90_itl_ms": point.step_ms_p90,
        "p99_itl_ms": point.step_ms_p99,
        "gpu_count": provenance.devices,
        # vLLM counts the GPUs as the product of these three.
        "tensor_parallel_size": provenance.devices and provenance.devices // (pipeline * data),
        "pipeline_parallel_size": provenance.devices and pipeline,
        "data_parallel_size": provenance.devices and data,
    }
    return {key: value for key, value in run.items() if value is not None}


def to_dynamo(sweeps: Sweeps, out: Path) -> Export:
    """The planner's profile of one decode worker, with all of its data-parallel ranks."""
    warnings = list(_inherited(sweeps))
    provenances = [result.provenance for result in sweeps.values()]
    if fields := [field for field in differing(provenances) if field not in SWEEP_FIELDS]:
        raise KVFillError(
            f"Dynamo's file is of one deployment, and these results differ in {', '.join(fields)}"
        )
    first = provenances[0]
    if not first.kv_cache_tokens or not first.devices:
        raise KVFillError(
            "Dynamo needs the KV cache's size and the number of devices, and the result lacks one"
        )
    capacity = first.kv_cache_tokens * (first.data_parallel_size or 1)
    points = [point for result in sweeps.values() for point in result.points]
    contexts = [p.context + r.provenance.output_len / 2 for r in sweeps.values() for p in r.points]
    usage = [context * p.batch / capacity for context, p in zip(contexts, points, strict=True)]
    batches = {point.batch for point in points}
    if min(len(set(contexts)), len(batches)) < 2 or len(points) < DYNAMO_LEAST_POINTS:
        warnings.append(
            f"The planner needs {DYNAMO_LEAST_POINTS} or more points to fit its model, over two or "
            "more contexts and batches."
        )
    if (first.data_parallel_size or 1) > 1:
        warnings.append("The planner does not use this file for a worker with data parallel.")
    if max(usage) > 1:
        warnings.append(
            "This model's cache does not grow by the token, so a usage by Dynamo's rule is over 1."
        )
    content = {
        "x_kv_usage": usage,
        "y_context_length": contexts,
        "z_itl": list(map(_forward_pass_ms, points)),
        "z_thpt_per_gpu": [point.tokens_per_s / first.devices for point in points],
        "max_kv_tokens": capacity,
    }
    return Export({out if out.suffix.lower() == ".json" else out / DYNAMO_FILE: content}, warnings)


def _forward_pass_ms(point: Point) -> float:
    """The planner divides by the acceptance length itself, and has a front end of its own."""
    return point.engine_step_ms or point.mean_ms * (point.acceptance_length or 1)


def _inherited(sweeps: Sweeps) -> Iterator[str]:
    """The other tools' files have no place for these."""
    if not any(result.points for result in sweeps.values()):
        raise KVFillError("there is no point to export")
    for name, result in sweeps.items():
        if result.complete is False:
            yield f"{name} is not complete."
        yield from (f"{name}: {warning}" for warning in result.warnings)


EXPORTS: dict[str, Callable[[Sweeps, Path], Export]] = {"vllm": to_vllm, "dynamo": to_dynamo}
