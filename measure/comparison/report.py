"""Puts a comparison into a table and words."""

from collections.abc import Mapping

from kvfill.measure.comparison.result import CompareResult, Outcome, Verdict
from kvfill.measure.results.columns import ACCEPTANCE, DEVICE_STEP, DRAFTS
from kvfill.measure.results.layout import Column, Report, Table, table_of
from kvfill.measure.results.models import Change

VERDICTS: dict[Verdict | None, str] = {
    "within": "is within the tolerance",
    "differs": "differs",
    "not_enough_rounds": "has not had enough rounds",
    "unchecked": "cannot pass",
}
COLUMNS: list[Column[Outcome]] = [
    Column("TTFT ms", "The batch's mean time to its first token.", lambda run: run.ttft_ms),
    Column(
        "tail",
        "The last tokens of each prompt, which the engine computed.",
        lambda run: run.uncached_prompt_tokens,
    ),
    Column("step ms", "The median time of a decode step.", lambda run: run.step_ms),
    Column("step against prefill", "With its 95% interval.", lambda run: _change(run.step_change)),
    Column(
        "same tokens",
        "The share of greedy tokens that equal the real prefill's.",
        lambda run: None if run.own_prompts else f"{run.token_agreement:.0%}",
    ),
    DEVICE_STEP,
    ACCEPTANCE,
    DRAFTS,
    Column(
        "TPOT ms",
        "The mean time per output token.",
        lambda run: None if run.drafted_tokens is None else run.tpot_ms,
    ),
    Column("experts a step", "The mean for a layer.", lambda run: run.distinct_experts),
    Column("hottest expert", "The busiest one's tokens.", lambda run: run.hottest_expert_load),
    Column("non-finite logits", "Rows with a NaN or infinity.", lambda run: run.non_finite_logits),
]


def comparison_report(result: CompareResult) -> Report:
    judged = {name: run for name, run in result.runs.items() if run.verdict}
    notes = [_findings(name, run) for name, run in judged.items()]
    if not judged:
        notes.append(
            "This result is older than verdicts, and went by estimates: mind the intervals."
        )
    notes.append(_recommendation(result))
    if result.complete is False:
        notes.insert(0, f"The comparison is not complete: {result.provenance.repeats} rounds ran.")
    title = f"Fills against real prefill on {result.provenance.model}"
    return Report(title, _table(result.runs), result.warnings, notes)


def _table(runs: Mapping[str, Outcome]) -> Table:
    table = table_of(COLUMNS, list(runs.values()))
    rows = [[name, *row] for name, row in zip(runs, table.rows, strict=True)]
    return table._replace(headings=["run", *table.headings], rows=rows)


def _change(change: Change | None) -> str:
    if change is None:
        return "-"
    size = f"{change.estimate:+.1%}" if change.measurable else "no measurable difference"
    return f"{size} ({change.low:+.1%} to {change.high:+.1%})"


def _findings(name: str, run: Outcome) -> str:
    return f"{name} {VERDICTS[run.verdict]}: {'; '.join(run.findings)}."


def _recommendation(result: CompareResult) -> str:
    limit = f"within {100 * result.tolerance:g}% of real prefill"
    if result.recommended is not None:
        return f"The cheapest strategy {limit} is {result.recommended!r}."
    is_open = any(run.verdict in ("not_enough_rounds", "unchecked") for run in result.runs.values())
    return f"No strategy {'has been shown to be' if is_open else 'is'} {limit}."
