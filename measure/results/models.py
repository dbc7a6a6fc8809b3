"""What all results share. docs/formats.md explains each field.

A field with a default may be missing from a file of format 1. Fields are never removed or renamed.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from kvfill.measure.caveats import Caveat

# 1 has no `format_version`, and its steps include vLLM's output processing.
FORMAT_VERSION = 2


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
    serve_args: list[str] | None = None  # what follows `vllm serve` on the user's own line
    serve_note: str | None = None  # how those differ from what the user gave


class Qualified(Model):
    warnings: list[str] = []  # the words of each caveat
    caveats: list[Caveat] = []  # The files of earlier releases have only `warnings`.

    def with_caveats(self, caveats: Iterable[Caveat]) -> Self:
        found = list(dict.fromkeys(caveats))
        return self.model_copy(update={"caveats": found, "warnings": [c.message for c in found]})


class Result(Qualified):
    format_version: int = FORMAT_VERSION


class Measured(Result):
    """What is saved, shown and loaded. It is not `complete` if it was cut short."""

    complete: bool | None = None
    provenance: Provenance


class Target(NamedTuple):
    ms: float
    percentile: float | None = None

    def __str__(self) -> str:
        at = f" at p{self.percentile:g}" if self.percentile else ""
        return f"{self.ms:g} ms a token{at}"


class Skipped(Model):
    context: int
    batch: int
    reason: str
    largest_batch: int | None = None  # A CSV of format 1 lacks it.
    mix: str | None = None


class Change(Model):
    """A relative change against real prefill, with its 95% interval."""

    estimate: float
    low: float
    high: float
    measurable: bool


# These differ between two runs of one configuration, or repeat its flags.
INCIDENTAL = {"date", "strategy_reason", "serve_args", "serve_note"}


def differing(provenances: Sequence[Provenance]) -> dict[str, list[Any]]:
    fields = [each.model_dump(exclude=INCIDENTAL) for each in provenances]
    columns = {name: [each[name] for each in fields] for name in fields[0]}
    return {name: row for name, row in columns.items() if row.count(row[0]) < len(row)}
