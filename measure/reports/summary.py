"""What a page of sweeps opens with, and what it says of its columns and its limits."""

from collections.abc import Iterator

from kvfill.measure.reports.layout import Table, figure, optional_figure
from kvfill.measure.reports.series import Series, Sweeps, by_series, for_each_device
from kvfill.measure.reports.sweep import answers
from kvfill.measure.results.models import BenchResult, MaxBatch, Point
from kvfill.text import counted

ANSWER_HEADINGS = (
    *("context", "configuration", "target", "limited by", "users", "at ms", "tok/s user"),
    *("tok/s device", "devices"),
)
# By a table's heading.
MEANINGS = {
    "context": "Tokens in each prompt, or the mix that they were drawn from.",
    "batch": "Requests that decode together, over all data-parallel ranks: the users.",
    "TPOT ms": "Time per output token for one user: the median, or with speculation the mean.",
    "95% CI": "How far the 95% interval of the TPOT reaches, by the noise between repeats.",
    "mean TPOT": "All timed steps over all their tokens, in ms.",
    "median TPOT": "The median of each step's time over its tokens, in ms.",
    "tok/s": "Output tokens a second, of the whole batch.",
    "tok/s user": "Output tokens a second that one user sees.",
    "tok/s device": "Output tokens a second, over the number of devices.",
    "step p50": "The median time of a decode step, in ms.",
    "step p90": "The time that 90% of the steps stay under, in ms.",
    "step p99": "The time that 99% of the steps stay under, in ms.",
    "TPOT p": "The step time at that percentile over the tokens of a step, in ms.",
    "device p50": "The median step by the device's own clock, in ms.",
    "accept length": "With speculation, the tokens that a request gains in a step.",
    "accepted / drafted": "Speculative tokens that were accepted, and that were proposed.",
    "cache used": "The share of the KV cache that the batch holds.",
    "admit ms": "From sending the batch until every request has its first token.",
    "fill ms": "The part of the admission that was spent writing the KV cache.",
    "KV": "What the cache held: synthetic values, a recording's (exact, stitched or tiled), or a "
    "real prefill's.",
}
NOT_MEASURED = (
    "Prefill. Only steps in which the whole batch decodes are timed, as on a decode instance. A "
    "server that also prefills is slower, and admission here is no real time to first token.",
    "Queueing, and the transfer of KV from a prefill instance.",
    "What differs from one start of an engine to the next: an interval covers the noise in one.",
)
NO_FRONT_END = "The server's front end, where kvfill ran the engine itself: detokenizing and HTTP."


def meanings(tables: list[Table]) -> dict[str, str]:
    headings = dict.fromkeys(heading for table in tables for heading in table.headings)
    found = {
        each: MEANINGS.get(each) or MEANINGS.get(each.rstrip("0123456789.")) for each in headings
    }
    return {heading: meaning for heading, meaning in found.items() if meaning}


def not_measured(sweeps: Sweeps) -> list[str]:
    provenances = [result.provenance for result in sweeps.values()]
    in_process = any(not each.url and (each.data_parallel_size or 1) == 1 for each in provenances)
    return [*NOT_MEASURED, *[NO_FRONT_END] * in_process]


def headlines(sweeps: Sweeps) -> list[str]:
    results = list(sweeps.values())
    if len(results) == 1 and results[0].max_batch:
        return answers(results[0])
    if any(result.max_batch for result in results):
        return list(_best_under_target(sweeps)) or ["No configuration meets its target."]
    lines = [
        _best(f"At {series}, the", {n: max(p, key=_rate) for n, p in points.items()}, sweeps)
        for series, points in by_series(sweeps).items()
    ]
    return lines or ["No point could be measured."]


def answer_table(sweeps: Sweeps) -> Table:
    rows = []
    for series, name, found, point in _searches(sweeps):
        result = sweeps[name]
        row = [series.mix or str(series.context), name, _target(result), found.limited_by]
        row += [str(found.batch), *map(optional_figure, _figures(point, result))]
        rows.append([*row, str(result.provenance.devices or "-")])
    return Table(ANSWER_HEADINGS, rows, text_columns=4)


def _figures(point: Point | None, result: BenchResult) -> list[float | None]:
    if point is None:
        return [None] * 3
    time = point.percentile_ms or point.tpot_ms
    return [time, point.tokens_per_s_per_user, for_each_device(point, result)]


def _searches(sweeps: Sweeps) -> list[tuple[Series, str, MaxBatch, Point | None]]:
    searches = []
    for name, result in sweeps.items():
        points = {(point.context, point.mix, point.batch): point for point in result.points}
        for found in result.max_batch:
            point = points.get((found.context, found.mix, found.batch))
            searches.append((Series(found.context, found.mix or ""), name, found, point))
    return sorted(searches, key=lambda search: search[0])


def _best_under_target(sweeps: Sweeps) -> Iterator[str]:
    """Only answers to the same question are ranked."""
    rivals: dict[tuple[Series, str], dict[str, Point]] = {}
    for series, name, _, point in _searches(sweeps):
        if point:
            rivals.setdefault((series, _target(sweeps[name])), {})[name] = point
    for (series, target), points in rivals.items():
        yield _best(f"At {series} and under {target}, the", points, sweeps)


def _best(opening: str, points: dict[str, Point], sweeps: Sweeps) -> str:
    rates = {name: for_each_device(point, sweeps[name]) or 0 for name, point in points.items()}
    unit = "for each device"
    if not all(rates.values()):
        rates, unit = {name: _rate(point) for name, point in points.items()}, "in all"
    name, *others = sorted(rates, key=lambda name: -rates[name])
    point = points[name]
    line = f"{opening} highest throughput is {figure(rates[name])} tokens/s {unit}: "
    line += f"{name}, with " * (len(sweeps) > 1)
    line += f"{counted(point.batch, 'user')} at a TPOT of {figure(point.tpot_ms)} ms."
    surely = rates[name] * point.tpot_ms / (point.tpot_ms_high or point.tpot_ms)
    if close := [
        other
        for other in others
        if rates[other] * (ms := points[other].tpot_ms) / (points[other].tpot_ms_low or ms)
        >= surely
    ]:
        line += f" Within noise of it: {', '.join(close)}."
    return line


def _rate(point: Point) -> float:
    return point.tokens_per_s


def _target(result: BenchResult) -> str:
    provenance = result.provenance
    target = f"{provenance.max_tpot_ms:g} ms" if provenance.max_tpot_ms else "the target"
    return f"{target} at p{provenance.percentile:g}" if provenance.percentile else target
