"""Puts a comparison into words and files."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from kvfill.cli.console import Table, figure, print_lines, print_table
from kvfill.measure.reports.files import Report, write_html, write_json
from kvfill.measure.verdict import Change, Outcome, cheapest_within, is_within
from kvfill.plugins.discovery import PREFILL


def publish(
    outcomes: Mapping[str, Outcome], is_moe: bool, provenance: dict[str, Any], args: Namespace
) -> None:
    real, tolerance = outcomes[PREFILL], args.tolerance / 100
    best = cheapest_within(outcomes, real, tolerance)
    table = _table(outcomes)
    notes = [*_caveats(outcomes, is_moe), _verdict(best, outcomes, tolerance)]
    print_table(table)
    print_lines(notes)

    runs = {
        name: asdict(outcome) | {"within_tolerance": is_within(outcome, real, tolerance)}
        for name, outcome in outcomes.items()
    }
    runs[PREFILL]["within_tolerance"] = None
    if args.json:
        verdict = {"recommended": best, "tolerance": tolerance}
        write_json(args.json, {"runs": runs, **verdict, "provenance": provenance})
    if args.html:
        from kvfill.measure.reports.plots import comparison_plots

        report = Report(f"Fills against real prefill on {args.model}", table, notes, provenance)
        write_html(args.html, report, comparison_plots(runs, tolerance))


def _table(outcomes: Mapping[str, Outcome]) -> Table:
    real = outcomes[PREFILL]
    columns: dict[str, Callable[[Outcome], str]] = {
        "TTFT ms": lambda each: figure(each.ttft_ms),
        "step ms": lambda each: figure(each.step_ms),
        "step against prefill": lambda each: _change(each.step_change),
        "same tokens": lambda each: f"{each.token_agreement:.0%}",
    }
    if real.accepted_tokens is not None:
        columns["accepted / drafted"] = lambda each: f"{each.accepted_tokens}/{each.drafted_tokens}"
        columns["TPOT ms"] = lambda each: figure(each.tpot_ms)
    if real.distinct_experts is not None:
        columns["experts a step"] = lambda each: figure(each.distinct_experts or 0)
    if real.non_finite_logits is not None:
        columns["non-finite logits"] = lambda each: str(each.non_finite_logits)
    rows = [[name, *(cell(each) for cell in columns.values())] for name, each in outcomes.items()]
    return Table(["run", *columns], rows)


def _change(change: Change | None) -> str:
    if change is None:
        return "-"
    size = f"{change.estimate:+.1%}" if change.measurable else "no measurable difference"
    return f"{size} ({change.low:+.1%} to {change.high:+.1%})"


def _caveats(outcomes: Mapping[str, Outcome], is_moe: bool) -> Iterator[str]:
    if is_moe and outcomes[PREFILL].distinct_experts is None:
        yield "Experts were not counted: CUDA graphs hide them. Run again with --enforce-eager."
    if outcomes[PREFILL].non_finite_logits is None:
        yield "Logits were not checked: this engine computes them out of the probe's sight."
    for name, outcome in outcomes.items():
        if name != PREFILL and outcome.prefilled_tokens:
            yield f"{name}: {outcome.prefilled_tokens} tokens were really prefilled."
        if "tiled" in (outcome.fidelity or ""):
            yield f"{name}: some prompts are not in the recording, so their KV was tiled."
        if outcome.preemptions:
            yield f"{name}: preemptions cut the timing short."


def _verdict(best: str | None, outcomes: Mapping[str, Outcome], tolerance: float) -> str:
    limit = f"within {100 * tolerance:g}% of real prefill"
    changes = [each.tpot_change for name, each in outcomes.items() if best in (None, name)]
    unsure = any(
        each and (each.low < -tolerance < each.high or each.low < tolerance < each.high)
        for each in changes
    )
    caveat = " The timing is too noisy to be sure of that: raise --repeats." if unsure else ""
    if best is None:
        return f"No strategy measured {limit}.{caveat}"
    return f"The cheapest strategy {limit} is {best!r}.{caveat}"
