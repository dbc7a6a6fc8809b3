"""Puts a sweep into a table and words."""

from collections.abc import Callable

from kvfill.measure.reports.layout import Report, Table, figure, optional_figure
from kvfill.measure.results import BenchResult, MaxBatch, Point, Skipped


def sweep_report(result: BenchResult) -> Report:
    notes = [
        *map(_skipped_note, result.skipped),
        *(_max_batch_note(found, result.provenance.max_tpot_ms) for found in result.max_batch),
    ]
    if result.complete is False:
        notes.append("The sweep is not complete: these are its finished points.")
    title = f"Decode speed of {result.provenance.model}"
    return Report(title, _table(result.points), result.warnings, notes)


def _table(points: list[Point]) -> Table:
    speculative = any(point.acceptance_length for point in points)
    columns: dict[str, Callable[[Point], str]] = {
        "context": lambda point: f"{point.context}{_mark(point.requested_context)}",
        "batch": lambda point: f"{point.batch}{_mark(point.prefilled_tokens or point.preemptions)}",
        "TPOT ms": lambda point: figure(point.tpot_ms),
        "95% CI": _margin,
    }
    if speculative:
        columns["median TPOT"] = lambda point: optional_figure(point.tpot_ms_median)
    else:
        columns["mean TPOT"] = lambda point: optional_figure(point.tpot_ms_mean)
    columns |= {
        "tok/s": lambda point: figure(point.tokens_per_s),
        "tok/s user": lambda point: figure(point.tokens_per_s_per_user),
        "step p50": lambda point: figure(point.step_ms_median),
        "step p90": lambda point: figure(point.step_ms_p90),
        "step p99": lambda point: figure(point.step_ms_p99),
    }
    if any(point.device_step_ms for point in points):
        columns["device p50"] = lambda point: optional_figure(point.device_step_ms)
    if speculative:
        columns["accept length"] = lambda point: optional_figure(point.acceptance_length)
        columns["accepted / drafted"] = lambda p: f"{p.accepted_tokens}/{p.drafted_tokens}"
    columns |= {
        "admit ms": lambda point: figure(point.admission_ms),
        "fill ms": lambda point: figure(point.fill_ms),
        "KV": lambda point: point.fidelity or "prefill",
    }
    rows = [[cell(point) for cell in columns.values()] for point in points]
    return Table(list(columns), rows, text_columns=0)


def _mark(has_warning: object) -> str:
    return "*" if has_warning else ""


def _margin(point: Point) -> str:
    if point.tpot_ms_high is None:
        return "-"
    margin = point.tpot_ms_high / point.tpot_ms - 1
    return f"{margin:.{1 if margin < 0.1 else 0}%}{_mark(point.noisy)}"


def _skipped_note(skipped: Skipped) -> str:
    note = f"Skipped context {skipped.context}, batch {skipped.batch}: {skipped.reason}."
    if skipped.largest_batch and skipped.largest_batch < skipped.batch:
        note += f" The largest batch that fits is {skipped.largest_batch}."
    return note


def _max_batch_note(found: MaxBatch, max_tpot_ms: float | None) -> str:
    target = "the target" if max_tpot_ms is None else f"{max_tpot_ms:g} ms"
    answer = "none" if found.tpot_ms is None else f"{found.batch}, at {figure(found.tpot_ms)} ms"
    return (
        f"Largest batch under {target} at context {found.context}: {answer} "
        f"(limited by {found.limited_by})."
    )
