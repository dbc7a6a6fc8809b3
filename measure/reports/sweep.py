"""Puts a sweep's results into words and files."""

from argparse import Namespace
from dataclasses import asdict, fields
from typing import Any

from kvfill.cli.console import Table, figure, print_lines, print_table
from kvfill.measure.reports.files import Report, write_csv, write_html, write_json
from kvfill.measure.sweep import MaxBatch, Point, Results
from kvfill.text import counted

HEADINGS = (
    *("context", "batch", "TPOT ms", "tok/s", "tok/s user", "step p50", "step p90", "step p99"),
    *("spread", "admit ms", "fill ms", "KV"),
)


def publish(results: Results, provenance: dict[str, Any], args: Namespace) -> None:
    results.points.sort(key=lambda point: (point.context, point.batch))
    notes = [
        *(_mark_note(point) for point in results.points if _is_marked(point)),
        *(
            f"Skipped context {each.context}, batch {each.batch}: {each.reason}. "
            f"The largest batch that fits is {each.largest_batch}."
            for each in results.skipped
        ),
        *(_max_batch_note(each, args.max_tpot_ms) for each in results.max_batch),
    ]
    table = Table(HEADINGS, [_row(point) for point in results.points])
    if results.points:
        print_table(table, text_columns=0)
    print_lines(notes)

    content = asdict(results)
    if args.json:
        write_json(args.json, content | {"provenance": provenance})
    if args.csv:
        columns = [*(each.name for each in fields(Point)), "skipped", *provenance]
        skipped = [each | {"skipped": each["reason"]} for each in content["skipped"]]
        write_csv(args.csv, columns, [row | provenance for row in content["points"] + skipped])
    if args.html:
        from kvfill.measure.reports.plots import sweep_plots

        report = Report(f"Decode speed of {args.model}", table, notes, provenance)
        write_html(args.html, report, sweep_plots(content["points"]))


def _row(point: Point) -> list[str]:
    steps = point.step_ms_median, point.step_ms_p90, point.step_ms_p99
    return [
        str(point.context),
        f"{point.batch}{'*' if _is_marked(point) else ''}",
        *map(figure, (point.tpot_ms, point.tokens_per_s, point.tokens_per_s_per_user, *steps)),
        "-" if point.spread is None else f"{point.spread:.0%}",
        figure(point.admission_ms),
        figure(point.fill_ms),
        point.fidelity or "prefill",
    ]


def _is_marked(point: Point) -> bool:
    return bool(point.prefilled_tokens or point.preemptions)


def _mark_note(point: Point) -> str:
    events = []
    if point.prefilled_tokens:
        events.append(f"{point.prefilled_tokens} tokens were really prefilled")
    if point.preemptions:
        events.append(f"{counted(point.preemptions, 'preemption')} cut the timing short")
    return f"* Context {point.context}, batch {point.batch}: {' and '.join(events)}."


def _max_batch_note(found: MaxBatch, max_tpot_ms: float) -> str:
    answer = "none" if found.tpot_ms is None else f"{found.batch}, at {figure(found.tpot_ms)} ms"
    return (
        f"Largest batch under {max_tpot_ms:g} ms at context {found.context}: {answer} "
        f"(limited by {found.limited_by})."
    )
