"""Ranks sweeps by their throughput under one target."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kvfill.measure.results.layout import Column, Table, figure, listed, table_of
from kvfill.measure.results.models import BenchResult, MaxBatch, Point
from kvfill.measure.results.serve_line import serve_lines
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sweep.columns import MEAN, RATE
from kvfill.measure.sweep.series import Series, Sweeps, by_series
from kvfill.measure.sweep.target import (
    Target,
    mean_margin,
    mean_ms,
    percentile_trial,
    tokens_per_s,
    trial_of,
)
from kvfill.text import counted

# Figures that are nearer than this are a tie, however narrow their intervals.
TIE = 0.005


class Entry(NamedTuple):
    """A configuration's best point at one context."""

    series: Series
    name: str
    point: Point
    devices: int | None  # None where no result knows its own
    # How far noise could move its rate down and up, as logarithms.
    down: float
    up: float

    @property
    def rate(self) -> float:
        return tokens_per_s(self.point) / (self.devices or 1)

    def beats(self, other: "Entry") -> bool:
        return math.log(self.rate / other.rate) > max(TIE, math.hypot(self.down, other.up))


class Ranking(NamedTuple):
    target: Target | None
    table: Table
    headlines: list[str]
    notes: list[str]
    winners: list[str]  # the first at each context
    serve_lines: dict[str, str]  # of the winners, by name


def common_target(sweeps: Sweeps, max_tpot_ms: float | None = None) -> Target | None:
    """The one given, or else the strictest that any of them was measured under."""
    provenances = [result.provenance for result in sweeps.values()]
    ms = max_tpot_ms or min(filter(None, (each.max_tpot_ms for each in provenances)), default=None)
    percentile = max(filter(None, (each.percentile for each in provenances)), default=None)
    return Target(ms, percentile) if ms else None


def rank(sweeps: Sweeps, max_tpot_ms: float | None = None) -> Ranking:
    target = common_target(sweeps, max_tpot_ms)
    counts_devices = any(result.provenance.devices for result in sweeps.values())
    places: list[tuple[str, Entry]] = []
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
        entries.sort(key=lambda entry: -entry.rate)
        headlines.append(_headline(series, entries, target, is_alone=len(sweeps) == 1))
        places += zip(_places(entries), entries, strict=True)
        if entries:
            winners.append(entries[0].name)
            notes += _where_others_win(entries[0], measured)
    if target and (others := [n for n, r in sweeps.items() if Target.of(r.provenance) != target]):
        subject = (
            "the batches that it" if len(sweeps) == 1 else f"the batches that {listed(others)}"
        )
        notes.append(
            f"Only {subject} happened to measure are judged, as there was no search under "
            f"{target}. A larger one may fit."
        )
    table = table_of(COLUMNS, places, text_columns=3)
    headlines = headlines or ["No point could be measured."]
    return Ranking(target, table, headlines, notes, winners, serve_lines(winners, sweeps))


def warnings_of(results: Mapping[str, BenchResult | SizeResult]) -> list[str]:
    """Each once, after the configurations that have it."""
    names: dict[str, list[str]] = {}
    for name, result in results.items():
        what = "sweep" if isinstance(result, BenchResult) else "search"
        cut_short = [f"The {what} is not complete."] if result.complete is False else []
        for warning in dict.fromkeys([*cut_short, *result.warnings]):
            names.setdefault(warning, []).append(name)
    return [
        warning if len(having) == len(results) else f"{', '.join(having)}: {warning}"
        for warning, having in names.items()
    ]


def _best_of(
    series: Series, name: str, result: BenchResult, points: Sequence[Point], target: Target | None
) -> Entry | str:
    """Or why it has none."""
    measured, search = result.provenance.percentile, _search(series, result, target)
    if not points:
        return "it has no point there"
    passing = [point for point in points if not point.preemptions]
    if target:
        if target.percentile and not percentile_trial(points[0], target.percentile, measured):
            return f"its p{target.percentile:g} was not measured"
        passing = [p for p in passing if trial_of(p, target.percentile, measured).ms <= target.ms]
    if search:  # Beyond its answer, a point passed in only some of the engine's starts.
        passing = [point for point in passing if point.batch <= search.batch]
    if not passing:
        return f"none of its batches stays under {target}" if target else "it was preempted"
    point = max(passing, key=tokens_per_s)
    down = up = math.log1p(mean_margin(point))
    if search and search.batch == point.batch:  # Under a target, the rate goes with the batch.
        down = max(down, math.log(point.batch / (search.batch_low or point.batch)))
        up = max(up, math.log((search.batch_high or point.batch) / point.batch))
    return Entry(series, name, point, result.provenance.devices, down, up)


def _search(series: Series, result: BenchResult, target: Target | None) -> MaxBatch | None:
    searches = result.max_batch if Target.of(result.provenance) == target else []
    return next((each for each in searches if (each.context, each.mix or "") == series), None)


def _places(entries: Sequence[Entry]) -> list[str]:
    """One shares the place of the best that it is not measurably behind."""
    places: list[int] = []
    for index, entry in enumerate(entries):
        is_tied = places and not entries[places[-1]].beats(entry)
        places.append(places[-1] if is_tied else index)
    return [f"{place + 1} (tie)" if places.count(place) > 1 else str(place + 1) for place in places]


def _headline(
    series: Series, entries: Sequence[Entry], target: Target | None, is_alone: bool
) -> str:
    if not entries:
        return f"{series.in_words}, no batch that was measured stays under {target or 'its cache'}."
    best = entries[0]
    unit = "for each device" if best.devices else "in all"
    figures = (
        f"{figure(best.rate)} tokens/s {unit}, with {counted(best.point.batch, 'user')} who each "
        f"get a token every {figure(mean_ms(best.point))} ms on average"
    )
    opening = f"{series.in_words} and under {target}" if target else series.in_words
    if is_alone:
        return f"{opening}, the highest throughput is {figures}."
    places = _places(entries)
    if tied := [e.name for e, place in zip(entries, places, strict=True) if place == "1 (tie)"]:
        return f"{opening}, {listed(tied)} tie, within the noise. {best.name} makes {figures}."
    lead = (
        f" That is {best.rate / entries[1].rate - 1:.0%} more than {entries[1].name}."
        if entries[1:]
        else ""
    )
    return f"{opening}, {best.name} is the best. It makes {figures}.{lead}"


def _where_others_win(winner: Entry, measured: dict[str, list[Point]]) -> Iterator[str]:
    """The batches at which another gives each user measurably quicker tokens."""
    wins: dict[str, list[tuple[Point, Point]]] = {}
    for ours in measured[winner.name]:
        rivals = {n: p for n, points in measured.items() for p in points if p.batch == ours.batch}
        name, theirs = min(rivals.items(), key=lambda rival: mean_ms(rival[1]))
        noise = math.hypot(mean_margin(ours), mean_margin(theirs))
        if mean_ms(ours) / mean_ms(theirs) - 1 > max(TIE, noise) and not theirs.preemptions:
            wins.setdefault(name, []).append((ours, theirs))
    for name, pairs in wins.items():
        (ours, theirs), batches = pairs[0], listed([point.batch for point, _ in pairs])
        yield (
            f"At {winner.series}, {name} is quicker than {winner.name} at batch {batches}: "
            f"{figure(mean_ms(theirs))} ms a token against {figure(mean_ms(ours))} at {ours.batch}."
        )


COLUMNS: list[Column[tuple[str, Entry]]] = [
    Column("context", "", lambda row: row[1].series.mix or row[1].series.context),
    Column("place", "Those that noise could swap share a place.", lambda row: row[0]),
    Column("configuration", "", lambda row: row[1].name),
    Column("users", "Its batch with the most throughput.", lambda row: row[1].point.batch),
    MEAN.of(lambda row: row[1].point),
    RATE.of(lambda row: row[1].point),
    Column("devices", "", lambda row: row[1].devices),
    Column("tok/s device", "", lambda row: row[1].devices and row[1].rate),
]
