"""What a measurement returns, and what its JSON holds. docs/formats.md explains each field.

A field with a default may be missing from a file of format 1. Fields are never removed or renamed.
"""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from kvfill.measure.caveats import Caveat

# 1 has no `format_version`, and its steps include vLLM's output processing.
FORMAT_VERSION = 2

BY_THE_TARGET = "--max-tpot-ms"  # as `MaxBatch.limited_by`

Verdict = Literal["within", "differs", "not_enough_rounds", "unchecked"]


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Sampling(Model):
    """None where it was left to a server that does not tell."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


class Provenance(Model):
    """What a result was measured on."""

    model: str
    engine_flags: str = ""
    dtype: str
    seed: int | None = None
    hardware: str
    kvfill: str
    vllm: str
    torch: str
    python: str
    date: str
    devices: int | None = None
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    data_parallel_size: int | None = None
    decode_context_parallel_size: int | None = None
    expert_parallel: bool | None = None
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    kv_cache_dtype: str | None = None
    attention_backend: str | None = None
    cuda_graph_mode: str | None = None
    async_scheduling: bool | None = None
    num_speculative_tokens: int | None = None
    forced_acceptance_length: float | None = None
    forced_routing: str | None = None
    url: str | None = None
    has_experts: bool | None = None
    dummy_weights: bool | None = None
    sampling: Sampling | None = None  # Without it, decoding was greedy.


class Qualified(Model):
    warnings: list[str] = []  # the words of each caveat
    caveats: list[Caveat] = []  # The files of earlier releases have only `warnings`.

    def with_caveats(self, caveats: Iterable[Caveat]) -> Self:
        found = list(dict.fromkeys(caveats))
        return self.model_copy(update={"caveats": found, "warnings": [c.message for c in found]})


class Result(Qualified):
    format_version: int = FORMAT_VERSION


class Explanation(Model):
    """Where a step's time goes, and the bytes that it must move."""

    weight_bytes: int | None = None
    kv_bytes: int | None = None
    achieved_gb_per_s: float | None = None
    peak_gb_per_s: float | None = None
    parts_ms: dict[str, float] = {}


class Point(Model):
    """One batch at one context, over all its repeats."""

    context: int
    batch: int
    tpot_ms: float
    tokens_per_s: float
    tokens_per_s_per_user: float
    step_ms_median: float
    step_ms_p90: float
    step_ms_p99: float
    spread: float | None = None
    timed_steps: int
    admission_ms: float
    fill_ms: float | None = None
    prefilled_tokens: int
    preemptions: int
    fidelity: str | None = None
    requested_context: int | None = None
    tpot_ms_median: float | None = None
    tpot_ms_mean: float | None = None
    tpot_ms_low: float | None = None
    tpot_ms_high: float | None = None
    repeat_tpot_ms: list[float] = []
    noisy: bool | None = None
    device_step_ms: float | None = None
    acceptance_length: float | None = None
    accepted_tokens: int | None = None
    drafted_tokens: int | None = None
    tokens_per_s_per_device: float | None = None
    cache_usage: float | None = None
    mix: str | None = None
    percentile_ms: float | None = None
    percentile_ms_low: float | None = None
    percentile_ms_high: float | None = None
    repeat_tpot_ms_mean: list[float] = []
    repeat_percentile_ms: list[float] = []
    engine_step_ms: float | None = None
    cuda_graph: bool | None = None
    power_w: float | None = None
    clock_mhz: float | None = None
    explanation: Explanation | None = None


class Skipped(Model):
    context: int
    batch: int
    reason: str
    largest_batch: int | None = None  # A CSV of format 1 lacks it.
    mix: str | None = None


class MaxBatch(Model):
    """The largest batch that was measured under the target at one context."""

    context: int
    batch: int
    tpot_ms: float | None = None
    limited_by: str
    mix: str | None = None
    # The range of batches that noise leaves open.
    batch_low: int | None = None
    batch_high: int | None = None


class BenchProvenance(Provenance):
    strategy: dict[str, Any]
    strategy_reason: str | None = None  # where `auto` or `real` chose it
    output_len: int
    repeats: int
    precision: float | None = None
    max_tpot_ms: float | None = None
    percentile: float | None = None
    starts: int | None = None  # With several, each of a point's repeats is one start.


class BenchResult(Result):
    """A sweep. It is not `complete` if it was cut short."""

    complete: bool | None = None
    points: list[Point]
    skipped: list[Skipped]
    max_batch: list[MaxBatch]
    provenance: BenchProvenance


class Change(Model):
    """A relative change against real prefill, with its 95% interval."""

    estimate: float
    low: float
    high: float
    measurable: bool


class Outcome(Model):
    """One strategy, or the real prefill, over all rounds of a comparison."""

    ttft_ms: float
    tpot_ms: float
    step_ms: float
    tpot_change: Change | None
    step_change: Change | None
    token_agreement: float
    accepted_tokens: int | None
    drafted_tokens: int | None
    distinct_experts: float | None
    non_finite_logits: int | None
    prefilled_tokens: int
    preemptions: int
    fidelity: str | None
    within_tolerance: bool | None = None
    tpot_ms_median: float | None = None
    tpot_ms_mean: float | None = None
    repeat_tpot_ms: list[float] = []
    device_step_ms: float | None = None
    acceptance_length: float | None = None
    agrees_with_prefill: bool | None = None
    hottest_expert_load: float | None = None
    own_prompts: bool | None = None
    verdict: Verdict | None = None
    findings: list[str] = []


class CompareProvenance(Provenance):
    strategies: list[dict[str, Any]]
    prompts: str
    prompt_tokens: list[int]
    output_len: int
    repeats: int


class CompareResult(Result):
    """A comparison. The first of `runs` is the real prefill."""

    complete: bool | None = None
    runs: dict[str, Outcome]
    recommended: str | None
    tolerance: float
    provenance: CompareProvenance


class RecordResult(Result):
    """How many prompts were recorded, and how many the folder now holds."""

    recorded: int
    total: int
    agrees_with_prefill: bool | None = None


class PointChange(Model):
    """One point that both sweeps have."""

    context: int
    mix: str | None
    batch: int
    before_ms: float
    after_ms: float
    change: Change | None  # None where a side has only one repeat
    mean_change: Change | None = None
    percentile_change: Change | None = None  # where both were given the same percentile
    over_limit: bool


class BatchChange(Model):
    """The largest batch at a context that both sweeps searched under the same target."""

    context: int
    mix: str | None
    before: int
    after: int
    measurable: bool
    over_limit: bool


class SizeChange(Model):
    """Two sizings' answers, each before and after."""

    replicas: tuple[int | None, int | None]
    devices: tuple[int | None, int | None]
    requests_per_s_per_replica: tuple[float | None, float | None]
    cost_per_million_tokens: tuple[float | None, float | None]
    over_limit: bool


class DiffResult(Qualified):
    points: list[PointChange]
    max_batch: list[BatchChange] = []
    sizing: SizeChange | None = None  # for results of `size`, which have no points
    lost: list[Skipped] = []  # what A ran and B could not
    provenance: dict[str, list[Any]]  # each field that differs, before and after
    fail_over: float | None
    failed: bool
