"""Puts a sweep into a table and words."""

from kvfill.measure.explain.report import Explained, sentence
from kvfill.measure.results.layout import Report, figure, share
from kvfill.measure.results.models import Skipped
from kvfill.measure.sweep.columns import main_table
from kvfill.measure.sweep.result import BY_THE_TARGET, BenchResult, MaxBatch, Point, Series
from kvfill.text import counted

MAX_SENTENCES = 12


def sweep_report(result: BenchResult) -> Report:
    report = points_report(result)
    return report._replace(notes=[*report.notes, *explanations(result), *answers(result)])


def points_report(result: BenchResult) -> Report:
    """Without the answers, which a page opens with."""
    means = {point.mix: point.context for point in result.points if point.mix}
    reason, tail = result.provenance.strategy_reason, result.provenance.uncached_prompt_tokens
    notes = [
        *([f"The strategy is {reason}."] if reason else []),
        *([f"The engine computed the last {tail} tokens of each prompt."] if tail else []),
        *(f"The mix {mix} has a mean context of {mean}." for mix, mean in means.items()),
        *map(_skipped_note, result.skipped),
    ]
    if result.complete is False:
        notes.append("The sweep is not complete: these are its finished points.")
    title = f"Decode speed of {result.provenance.model}"
    return Report(title, main_table(result), result.warnings, notes)


def answers(result: BenchResult) -> list[str]:
    """What each search found."""
    return [_answer(found, result) for found in result.max_batch]


def explained(result: BenchResult) -> list[Explained]:
    return [Explained(*p.series, p.batch, p.explanation) for p in result.points if p.explanation]


def explanations(result: BenchResult) -> list[str]:
    """Of many points, only each context's answer or else its largest batch."""
    rows, others = explained(result), []
    if len(rows) > MAX_SENTENCES:
        found = {(each.context, each.mix or "", each.batch) for each in result.max_batch}
        ranked = sorted(rows, key=lambda row: (row[:3] in found, row.batch))
        chosen = {row[:2]: row for row in ranked}.values()
        rows = [row for row in rows if row in chosen]
        others = ["The page and the result files explain the other points."]
    return [*filter(None, (sentence(row, result.provenance.devices) for row in rows)), *others]


def _skipped_note(skipped: Skipped) -> str:
    context = skipped.mix or skipped.context
    note = f"Skipped context {context}, batch {skipped.batch}: {skipped.reason}."
    if skipped.largest_batch and skipped.largest_batch < skipped.batch:
        note += f" The largest batch that fits is {skipped.largest_batch}."
    return note


def _answer(found: MaxBatch, result: BenchResult) -> str:
    provenance, key = result.provenance, (found.context, found.mix, found.batch)
    where = Series(found.context, found.mix or "").in_words
    target = provenance.target or "the target"
    limit = "the target" if found.limited_by == BY_THE_TARGET else found.limited_by
    point = next((p for p in result.points if (p.context, p.mix, p.batch) == key), None)
    if point is None:
        why = "" if found.limited_by == BY_THE_TARGET else f" The limit is {limit}."
        return f"{where}, not even one user fits under {target}.{why}"
    users = counted(found.batch, "user")
    if None not in (found.batch_low, found.batch_high) and found.batch_low != found.batch_high:
        users = f"about {users} ({found.batch_low} to {found.batch_high}, given the noise)"
    cache = f", and {share(point.cache_usage)} of the KV cache is used" if point.cache_usage else ""
    return (
        f"{where}, this deployment holds {users} under {target}. {_speed(point, result)} "
        f"The limit is {limit}{cache}."
    )


def _speed(point: Point, result: BenchResult) -> str:
    """The users over the mean time are the rate, so a reader can check it."""
    devices, rate = result.provenance.devices or 1, point.tokens_per_s
    words = f"Each gets a token every {figure(point.mean_ms)} ms on average"
    if point.percentile_ms and (percentile := result.provenance.percentile):
        words += f" ({percentile:g}% of them within {figure(point.percentile_ms)} ms)"
    words += f", which makes {figure(rate)} tokens/s in all"
    each = f", or {figure(rate / devices)} for each of {devices} devices" if devices > 1 else ""
    return f"{words}{each}."
