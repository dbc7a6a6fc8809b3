"""Puts a comparison into a table and words."""

from collections.abc import Callable, Mapping

from kvfill.measure.reports.layout import Report, Table, figure, optional_figure
from kvfill.measure.results import Change, CompareResult, Outcome


def comparison_report(result: CompareResult) -> Report:
    notes = [_verdict(result)]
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
        "same tokens": lambda run: f"{run.token_agreement:.0%}",
    }
    if real.device_step_ms is not None:
        columns["device ms"] = lambda run: optional_figure(run.device_step_ms)
    if real.accepted_tokens is not None:
        columns["accept length"] = lambda run: optional_figure(run.acceptance_length)
        columns["accepted / drafted"] = lambda run: f"{run.accepted_tokens}/{run.drafted_tokens}"
        columns["TPOT ms"] = lambda run: figure(run.tpot_ms)
    if real.distinct_experts is not None:
        columns["experts a step"] = lambda run: optional_figure(run.distinct_experts)
    if real.non_finite_logits is not None:
        columns["non-finite logits"] = lambda run: str(run.non_finite_logits)
    rows = [[name, *(cell(run) for cell in columns.values())] for name, run in runs.items()]
    return Table(["run", *columns], rows)


def _change(change: Change | None) -> str:
    if change is None:
        return "-"
    size = f"{change.estimate:+.1%}" if change.measurable else "no measurable difference"
    return f"{size} ({change.low:+.1%} to {change.high:+.1%})"


def _verdict(result: CompareResult) -> str:
    best, tolerance = result.recommended, result.tolerance
    limit = f"within {100 * tolerance:g}% of real prefill"
    changes = [run.tpot_change for name, run in result.runs.items() if best in (None, name)]
    unsure = any(
        change and (change.low < -tolerance < change.high or change.low < tolerance < change.high)
        for change in changes
    )
    caveat = " The timing is too noisy to be sure of that: raise --repeats." if unsure else ""
    if best is None:
        return f"No strategy measured {limit}.{caveat}"
    return f"The cheapest strategy {limit} is {best!r}.{caveat}"
