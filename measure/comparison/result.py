"""What `compare` returns. Fields are never removed or renamed."""

from typing import Any, Literal

from kvfill.measure.results.models import Change, Measured, Model, Provenance

Verdict = Literal["within", "differs", "not_enough_rounds", "unchecked"]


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
    uncached_prompt_tokens: int | None = None


class CompareProvenance(Provenance):
    strategies: list[dict[str, Any]]
    prompts: str
    prompt_tokens: list[int]
    output_len: int
    repeats: int


class CompareResult(Measured):
    """A comparison. The first of `runs` is the real prefill."""

    runs: dict[str, Outcome]
    recommended: str | None
    tolerance: float
    provenance: CompareProvenance
