"""What `--explain` found, in a sentence and a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvfill.measure.explain.result import Part
from kvfill.measure.results.layout import Column, Table, figure, table_of
from kvfill.measure.results.models import BenchResult, Explanation, Point
from kvfill.measure.sweep.columns import BATCH, CONTEXT

MAX_SENTENCES = 12


class Words(NamedTuple):
    name: str
    verb: str
    meaning: str


WORDS: dict[str, Words] = {
    Part.ATTENTION: Words(
        "attention", "is", "Time in attention, its indexer and recurrent layers such as Mamba."
    ),
    Part.MATRIX_PRODUCTS: Words(
        "matrix products", "are", "Time in matrix products, other than those of routed experts."
    ),
    Part.EXPERTS: Words("experts", "are", "Time in routed experts, and in choosing them."),
    Part.NORMS: Words(
        "norms and activations", "are", "Time in norms, activations and rotary embeddings."
    ),
    Part.COMMUNICATION: Words(
        "communication", "is", "Time in which the device only sends to or waits for the others."
    ),
    Part.SAMPLING: Words("sampling", "is", "Time in choosing tokens and checking drafts."),
    Part.OTHER: Words("other work", "is", "Time in work whose name kvfill does not recognise."),
    Part.IDLE: Words(
        "idle time", "is", "Time in which no kernel runs, or on a CPU no operator of torch."
    ),
}


class Explained(NamedTuple):
    point: Point
    explanation: Explanation


def explained(result: BenchResult) -> list[Explained]:
    return [Explained(point, point.explanation) for point in result.points if point.explanation]


def words_for(part: str) -> Words:
    """A later release's file may have other parts."""
    return WORDS.get(part) or Words(part.replace("_", " "), "is", "Time in that part.")


def sentences(result: BenchResult) -> list[str]:
    """Of many points, only each context's answer or else its largest batch."""
    points, others = explained(result), []
    if len(points) > MAX_SENTENCES:
        answers = {(found.context, found.mix, found.batch) for found in result.max_batch}
        ranked = sorted(points, key=lambda each: (_key(each.point) in answers, each.point.batch))
        chosen = {_key(each.point)[:2]: each for each in ranked}.values()
        points = [each for each in points if each in chosen]
        others = ["The page and the result files explain the other points."]
    return [
        *filter(None, (_sentence(*each, result.provenance.devices) for each in points)),
        *others,
    ]


def rate_in_words(explanation: Explanation, of: str = "of") -> str | None:
    """Such as "3.82 of 4.20 TB/s"."""
    if (rate := explanation.achieved_gb_per_s) is None:
        return None
    rates = [rate, explanation.peak_gb_per_s] if explanation.peak_gb_per_s else [rate]
    scale, unit = (1000, "TB/s") if max(rates) >= 1000 else (1, "GB/s")
    return f" {of} ".join(figure(each / scale) for each in rates) + f" {unit}"


def explanation_table(result: BenchResult) -> Table:
    rows = explained(result)
    parts = dict.fromkeys(p for row in rows for p, ms in row.explanation.parts_ms.items() if ms)
    columns: list[Column[Explanation]] = [
        *(
            Column(f"{words_for(part).name} ms", words_for(part).meaning, _time_in(part))
            for part in sorted(parts, key=order_of)
        ),
        Column(
            "weights",
            "The weights that a step must read on one device: the one that moves the most.",
            lambda each: _size(each.weight_bytes),
        ),
        Column(
            "KV and state",
            "The KV that a step must read there, and the recurrent state that it reads and writes.",
            lambda each: _size(each.kv_bytes),
        ),
        Column(
            "rate",
            "Those bytes divided by the median step, and the most that the device could read.",
            rate_in_words,
        ),
    ]
    return table_of(
        [
            *(column.of(_point_of) for column in (CONTEXT, BATCH)),
            *(column.of(_explanation_of) for column in columns),
        ],
        rows,
        text_columns=0,
    )


def order_of(part: str) -> int:
    return [*WORDS, part].index(part)


def _sentence(point: Point, explanation: Explanation, devices: int | None) -> str | None:
    if not (clauses := list(_clauses(explanation, (devices or 1) > 1))):
        return None
    return (
        f"At context {point.mix or point.context}, batch {point.batch}, {', and '.join(clauses)}."
    )


def _clauses(explanation: Explanation, has_several_devices: bool) -> Iterator[str]:
    parts = explanation.parts_ms
    if (total := sum(parts.values())) > 0:
        largest = max(parts, key=parts.__getitem__)
        name, verb, _ = words_for(largest)
        yield f"{name} {verb} {parts[largest] / total:.0%} of the step"
    sizes = {"weights": explanation.weight_bytes, "KV": explanation.kv_bytes}
    if known := [f"{_size(size)} of {name}" for name, size in sizes.items() if size is not None]:
        moved = f"the step moves {' and '.join(known)}"
        if has_several_devices:
            moved += " on its busiest device"
        if rate := rate_in_words(explanation, "of the device's"):
            moved += f", at {rate}"
        yield moved


def _size(num_bytes: int | None) -> str | None:
    if num_bytes is None:
        return None
    return f"{figure(num_bytes / 1e9)} GB" if num_bytes >= 1e9 else f"{figure(num_bytes / 1e6)} MB"


def _key(point: Point) -> tuple[int, str | None, int]:
    return point.context, point.mix, point.batch


def _time_in(part: str) -> Callable[[Explanation], float | None]:
    return lambda explanation: explanation.parts_ms.get(part)


def _point_of(row: Explained) -> Point:
    return row.point


def _explanation_of(row: Explained) -> Explanation:
    return row.explanation
