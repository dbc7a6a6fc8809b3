"""Puts a comparison into a table and words."""

from collections.abc import Callable, Mapping

from kvfill.measure.reports.layout import Report, Table, figure, optional_figure
from kvfill.measure.results.models import Change, CompareResult, Outcome, Verdict

VERDICTS: dict[Verdict | None, str] = {
    "within": "is within the tolerance",
    "differs": "differs",
    "not_enough_rounds": "has not had enough rounds",
    "unchecked": "cannot pass",
}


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
    real = next(iter(runs.values()))
    columns: dict[str, Callable[[Outcome], str]] = {
        "TTFT ms": lambda run: figure(run.ttft_ms),
        "step ms": lambda run: figure(run.step_ms),
        "step against prefill": lambda run: _change(run.step_change),
        "same tokens": lambda run: "-" if run.own_prompts else f"{run.token_agreement:.0%}",
    }
    if real.device_step_ms is not None:
        columns["device ms"] = lambda run: optional_figure(run.device_step_ms)
    if real.accepted_tokens is not None:
        columns["accept length"] = lambda run: optional_figure(run.acceptance_length)
        columns["accepted / drafted"] = lambda run: f"{run.accepted_tokens}/{run.drafted_tokens}"
        columns["TPOT ms"] = lambda run: figure(run.tpot_ms)
    if real.distinct_experts is not None:
        columns["experts a step"] = lambda run: optional_figure(run.distinct_experts)
    if real.hottest_expert_load is not None:
        columns["hottest expert"] = lambda run: optional_figure(run.hottest_expert_load)
    if real.non_finite_logits is not None:
        columns["non-finite logits"] = lambda run: str(run.non_finite_logits)
    rows = [[name, *(cell(run) for cell in columns.values())] for name, run in runs.items()]
    return Table(["run", *columns], rows)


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
