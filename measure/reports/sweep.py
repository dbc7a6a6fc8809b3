"""Puts a sweep into a table and words."""

from collections.abc import Callable

from kvfill.measure.reports.layout import Report, Table, figure, optional_figure
from kvfill.measure.results.models import BenchResult, MaxBatch, Point, Skipped
from kvfill.text import counted


def sweep_report(result: BenchResult) -> Report:
    means = {point.mix: point.context for point in result.points if point.mix}
    reason = result.provenance.strategy_reason
    notes = [
        *([f"The strategy is {reason}."] if reason else []),
        *(f"The mix {mix} has a mean context of {mean}." for mix, mean in means.items()),
        *map(_skipped_note, result.skipped),
        *answers(result),
    ]
    if result.complete is False:
        notes.append("The sweep is not complete: these are its finished points.")
    title = f"Decode speed of {result.provenance.model}"
    return Report(
        title, _table(result.points, result.provenance.percentile), result.warnings, notes
    )


def answers(result: BenchResult) -> list[str]:
    """What each search found, in a sentence."""
    return [_answer(found, result) for found in result.max_batch]


def _table(points: list[Point], percentile: float | None) -> Table:
    speculative = any(point.acceptance_length for point in points)
    columns: dict[str, Callable[[Point], str]] = {
        "context": lambda point: f"{point.mix or point.context}{_mark(point.requested_context)}",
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
    }
    if any(p.tokens_per_s_per_device not in (None, p.tokens_per_s) for p in points):
        columns["tok/s device"] = lambda point: optional_figure(point.tokens_per_s_per_device)
    columns |= {
        "step p50": lambda point: figure(point.step_ms_median),
        "step p90": lambda point: figure(point.step_ms_p90),
        "step p99": lambda point: figure(point.step_ms_p99),
    }
    if percentile and (speculative or percentile not in (50, 90, 99)):
        columns[f"TPOT p{percentile:g}"] = lambda point: optional_figure(point.percentile_ms)
    if any(point.device_step_ms for point in points):
        columns["device p50"] = lambda point: optional_figure(point.device_step_ms)
    if speculative:
        columns["accept length"] = lambda point: optional_figure(point.acceptance_length)
        columns["accepted / drafted"] = lambda p: f"{p.accepted_tokens}/{p.drafted_tokens}"
    if any(point.cache_usage for point in points):
        columns["cache used"] = lambda point: _share(point.cache_usage)
    columns |= {
        "admit ms": lambda point: figure(point.admission_ms),
        "fill ms": lambda point: optional_figure(point.fill_ms),
        "KV": lambda point: point.fidelity or "prefill",
    }
    rows = [[cell(point) for cell in columns.values()] for point in points]
    return Table(list(columns), rows, text_columns=0)


def _mark(has_warning: object) -> str:
    return "*" if has_warning else ""


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.{1 if value < 0.1 else 0}%}"


def _margin(point: Point) -> str:
    if point.tpot_ms_high is None:
        return "-"
    margin = point.tpot_ms_high / point.tpot_ms - 1
    return f"{margin:.{1 if margin < 0.1 else 0}%}{_mark(point.noisy)}"


def _skipped_note(skipped: Skipped) -> str:
    context = skipped.mix or skipped.context
    note = f"Skipped context {context}, batch {skipped.batch}: {skipped.reason}."
    if skipped.largest_batch and skipped.largest_batch < skipped.batch:
        note += f" The largest batch that fits is {skipped.largest_batch}."
    return note


def _answer(found: MaxBatch, result: BenchResult) -> str:
    provenance, key = result.provenance, (found.context, found.mix, found.batch)
    percentile, max_tpot_ms = provenance.percentile, provenance.max_tpot_ms
    target = "the target" if max_tpot_ms is None else f"{max_tpot_ms:g} ms"
    if percentile:
        target += f" at p{percentile:g}"
    answer = "none" if found.tpot_ms is None else counted(found.batch, "user")
    if point := next((p for p in result.points if (p.context, p.mix, p.batch) == key), None):
        answer += f", at {figure(point.percentile_ms or point.tpot_ms)} ms and "
        if point.tokens_per_s_per_device and provenance.devices not in (None, 1):
            rate = figure(point.tokens_per_s_per_device)
            answer += f"{rate} tokens/s for each of {provenance.devices} devices"
        else:
            answer += f"{figure(point.tokens_per_s)} tokens/s"
            answer += " on one device" if provenance.devices == 1 else " in all"
        if point.cache_usage:
            answer += f", with {_share(point.cache_usage)} of the KV cache in use"
    return (
        f"Largest batch under {target} at context {found.mix or found.context}: {answer} "
        f"(limited by {found.limited_by})."
    )
