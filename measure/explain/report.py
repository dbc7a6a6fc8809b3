"""What `--explain` found, in a sentence and a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvfill.measure.explain.result import Explanation, Part
from kvfill.measure.results.layout import Column, Table, figure, table_of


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
    context: int
    mix: str
    batch: int
    explanation: Explanation


def words_for(part: str) -> Words:
    """A later release's file may have other parts."""
    return WORDS.get(part) or Words(part.replace("_", " "), "is", "Time in that part.")


def rate_in_words(explanation: Explanation, of: str = "of") -> str | None:
    """Such as "3.82 of 4.20 TB/s"."""
    if (rate := explanation.achieved_gb_per_s) is None:
        return None
    rates = [rate, explanation.peak_gb_per_s] if explanation.peak_gb_per_s else [rate]
    scale, unit = (1000, "TB/s") if max(rates) >= 1000 else (1, "GB/s")
    return f" {of} ".join(figure(each / scale) for each in rates) + f" {unit}"


def explanation_table(rows: Sequence[Explained]) -> Table:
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
            Column("context", "Tokens in each prompt, or their mix.", lambda r: r.mix or r.context),
            Column("batch", "Requests that decode together.", lambda row: row.batch),
            *(column.of(_explanation_of) for column in columns),
        ],
        rows,
        text_columns=0,
    )


def order_of(part: str) -> int:
    return [*WORDS, part].index(part)


def sentence(row: Explained, devices: int | None) -> str | None:
    clauses = ", and ".join(_clauses(row.explanation, (devices or 1) > 1))
    return (
        f"At context {row.mix or row.context}, batch {row.batch}, {clauses}." if clauses else None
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


def _time_in(part: str) -> Callable[[Explanation], float | None]:
    return lambda explanation: explanation.parts_ms.get(part)


def _explanation_of(row: Explained) -> Explanation:
    return row.explanation
