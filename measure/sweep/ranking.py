"""Ranks sweeps by their throughput under one target."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from kvfill.measure.results.intervals import start_reach
from kvfill.measure.results.layout import Column, figure, listed, table_of
from kvfill.measure.results.models import Target
from kvfill.measure.results.ranking import TIE, Candidate, Ranking, placed, tied_for_first
from kvfill.measure.sweep.columns import MEAN, RATE
from kvfill.measure.sweep.result import BenchResult, MaxBatch, Point, Series, Sweeps, by_series
from kvfill.measure.sweep.target import batch_range, mean_margin, percentile_time, time_of
from kvfill.text import counted

BestPoint: TypeAlias = Candidate[Point]  # a configuration's best point at one context


def common_target(sweeps: Sweeps, max_tpot_ms: float | None = None) -> Target | None:
    """The one given, or else the strictest that any of them was measured under."""
    provenances = [result.provenance for result in sweeps.values()]
    ms = max_tpot_ms or min(filter(None, (each.max_tpot_ms for each in provenances)), default=None)
    percentile = max(filter(None, (each.percentile for each in provenances)), default=None)
    return Target(ms, percentile) if ms else None


def rank_sweeps(sweeps: Sweeps, max_tpot_ms: float | None = None) -> Ranking:
    target = common_target(sweeps, max_tpot_ms)
    counts_devices = any(result.provenance.devices for result in sweeps.values())
    rows: list[BestPoint] = []
    headlines, notes, winners = [], [], []
    for series, measured in by_series(sweeps).items():
        entries = []
        for name, result in sweeps.items():
            found = _best_of(series, name, result, measured.get(name, []), target)
            if counts_devices and not result.provenance.devices:
                found = "its number of devices is unknown"
            if isinstance(found, str):
                notes.append(f"At {series}, {name} is left out: {found}.")
            else:
                entries.append(found)
        entries = placed(entries)
        headlines.append(_headline(series, entries, target, is_alone=len(sweeps) == 1))
        rows += entries
        if entries:
            winners.append(entries[0].name)
            notes += _where_others_win(entries[0], measured, sweeps)
    if target and (others := [n for n, r in sweeps.items() if r.provenance.target != target]):
        subject = (
            "the batches that it" if len(sweeps) == 1 else f"the batches that {listed(others)}"
        )
        notes.append(
            f"Only {subject} happened to measure are judged, as there was no search under "
            f"{target}. A larger one may fit."
        )
    return Ranking(
        sweeps,
        winners,
        table=table_of(_columns(sweeps), rows, text_columns=3),
        headlines=headlines or ["No point could be measured."],
        notes=notes,
        target=target,
    )


def _best_of(
    series: Series, name: str, result: BenchResult, points: Sequence[Point], target: Target | None
) -> BestPoint | str:
    """Or why it has none."""
    measured, search = result.provenance.percentile, _search(series, result, target)
    if not points:
        return "it has no point there"
    passing = [point for point in points if not point.preemptions]
    if target:
        if target.percentile and not percentile_time(points[0], target.percentile, measured):
            return f"its p{target.percentile:g} was not measured"
        passing = [p for p in passing if time_of(p, target.percentile, measured).ms <= target.ms]
    if search:  # Beyond its answer, a point passed in only some of the engine's starts.
        passing = [point for point in passing if point.batch <= search.batch]
    if not passing:
        return f"none of its batches stays under {target}" if target else "it was preempted"
    point = max(passing, key=lambda point: point.tokens_per_s)
    down = up = _reach(point, result)
    if search and search.batch == point.batch:  # Under a target, the rate goes with the batch.
        low, high = batch_range(search, result)
        down, up = (
            max(down, math.log(point.batch / max(1, low))),
            max(up, math.log(high / point.batch)),
        )
    return Candidate(name, point.tokens_per_s_per_device or point.tokens_per_s, down, up, point)


def _reach(point: Point, result: BenchResult) -> float:
    return math.hypot(math.log1p(mean_margin(point)), start_reach(result.provenance.starts))


def _search(series: Series, result: BenchResult, target: Target | None) -> MaxBatch | None:
    searches = result.max_batch if result.provenance.target == target else []
    return next((each for each in searches if (each.context, each.mix or "") == series), None)


def _headline(
    series: Series, entries: Sequence[BestPoint], target: Target | None, is_alone: bool
) -> str:
    if not entries:
        return f"{series.in_words}, no batch that was measured stays under {target or 'its cache'}."
    best = entries[0]
    unit = "for each device" if best.item.tokens_per_s_per_device else "in all"
    figures = (
        f"{figure(best.score)} tokens/s {unit}, with {counted(best.item.batch, 'user')} who each "
        f"get a token every {figure(best.item.mean_ms)} ms on average"
    )
    opening = f"{series.in_words} and under {target}" if target else series.in_words
    if is_alone:
        return f"{opening}, the highest throughput is {figures}."
    tied = tied_for_first(entries)
    if tied:
        return f"{opening}, {listed(tied)} tie, within the noise. {best.name} makes {figures}."
    lead = (
        f" That is {best.score / entries[1].score - 1:.0%} more than {entries[1].name}."
        if entries[1:]
        else ""
    )
    return f"{opening}, {best.name} is the best. It makes {figures}.{lead}"


def _where_others_win(
    winner: BestPoint, measured: dict[str, list[Point]], sweeps: Sweeps
) -> Iterator[str]:
    """The batches at which another gives each user measurably quicker tokens."""
    wins: dict[str, list[tuple[Point, Point]]] = {}
    for ours in measured[winner.name]:
        rivals = {n: p for n, points in measured.items() for p in points if p.batch == ours.batch}
        name, theirs = min(rivals.items(), key=lambda rival: rival[1].mean_ms)
        noise = math.hypot(_reach(ours, sweeps[winner.name]), _reach(theirs, sweeps[name]))
        if math.log(ours.mean_ms / theirs.mean_ms) > max(TIE, noise) and not theirs.preemptions:
            wins.setdefault(name, []).append((ours, theirs))
    for name, pairs in wins.items():
        (ours, theirs), batches = pairs[0], listed([point.batch for point, _ in pairs])
        yield (
            f"At {winner.item.series}, {name} is quicker than {winner.name} at batch {batches}: "
            f"{figure(theirs.mean_ms)} ms a token against {figure(ours.mean_ms)} at {ours.batch}."
        )


def _columns(sweeps: Sweeps) -> list[Column[BestPoint]]:
    return [
        Column("context", "", lambda row: row.item.mix or row.item.context),
        Column("place", "Those that noise could swap share a place.", lambda row: row.place),
        Column("configuration", "", lambda row: row.name),
        Column("users", "Its batch with the most throughput.", lambda row: row.item.batch),
        MEAN.of(lambda row: row.item),
        RATE.of(lambda row: row.item),
        Column("devices", "", lambda row: sweeps[row.name].provenance.devices),
        Column("tok/s device", "", lambda row: row.item.tokens_per_s_per_device),
    ]
