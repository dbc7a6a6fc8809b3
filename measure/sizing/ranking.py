"""Ranks sizings of one trace by their cost, or else by their devices."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from kvfill.errors import KVFillError
from kvfill.measure.results.layout import Column, listed, table_of
from kvfill.measure.results.serve_line import serve_lines
from kvfill.measure.sizing.report import money, target_of
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sweep.ranking import TIE, Ranking
from kvfill.text import counted

Sizings: TypeAlias = Mapping[str, SizeResult]
# Two results have the same traffic if its rates are this near.
SAME = 0.01


class Row(NamedTuple):
    place: str
    name: str
    result: SizeResult


def same_question(one: SizeResult, other: SizeResult) -> bool:
    """Whether they were sized for the same traffic under the same target."""
    return target_of(one) == target_of(other) and all(
        math.isclose(getattr(one.traffic, name), getattr(other.traffic, name), rel_tol=SAME)
        for name in ("tokens_per_s", "window_tokens_per_s", "window_s")
    )


def rank_sizings(sizings: Sizings, max_tpot_ms: float | None = None) -> Ranking:
    """Among those that tie, the one that was seen to hold the most traffic comes first."""
    if any(max_tpot_ms not in (None, each.provenance.max_tpot_ms) for each in sizings.values()):
        raise KVFillError(
            "a result of `size` holds only for its own target: leave out --max-tpot-ms"
        )
    ranked, notes = _comparable(sizings)
    is_priced = all(each.cost_per_million_tokens for each in ranked.values())

    def price(name: str) -> float:
        result = ranked[name]
        cost = result.cost_per_million_tokens if is_priced else None
        return cost or result.devices or result.replicas or 0

    tiers: list[list[str]] = []
    for name in sorted(ranked, key=price):
        if not tiers or price(name) > price(tiers[-1][0]) * (1 + TIE):
            tiers.append([])
        tiers[-1].append(name)
    rows: list[Row] = []
    for tier in tiers:
        tier.sort(key=lambda name: -(ranked[name].headroom or 1))
        place = f"{len(rows) + 1}{' (tie)' if len(tier) > 1 else ''}"
        rows += [Row(place, name, ranked[name]) for name in tier]
    table = table_of(COLUMNS, rows, text_columns=2)
    if not rows:
        return Ranking(None, table, ["No configuration was sized."], notes, [], {})
    best, target = rows[0], target_of(rows[0].result)
    needs = f"{best.name} needs {counted(best.result.replicas or 0, 'replica')}"
    needs += f" ({counted(best.result.devices, 'device')})" if best.result.devices else ""
    if is_priced:
        needs += f", at {money(price(best.name))} for a million output tokens"
    if len(tiers[0]) > 1:
        verdict = f"{listed(tiers[0])} tie"
    else:
        verdict = f"{best.name} {'is the cheapest' if is_priced else 'needs the fewest devices'}"
    headlines, winners = [f"Under {target}, {verdict}. {needs}."], [best.name]
    return Ranking(target, table, headlines, notes, winners, serve_lines(winners, sizings))


def _comparable(sizings: Sizings) -> tuple[dict[str, SizeResult], list[str]]:
    """Those that can be ranked, and why each other cannot."""
    sized = [each for each in sizings.values() if each.replicas]
    # One with a short --max-model-len was spared a part of the traffic.
    usual = max(
        sized,
        key=lambda one: (sum(same_question(one, x) for x in sized), one.traffic.tokens_per_s),
        default=None,
    )
    ranked, notes = {}, []
    for name, result in sizings.items():
        if not (result.replicas and usual):
            why = "no number of replicas holds the traffic"
            why = why if result.complete else "its search was not finished"
        elif not same_question(result, usual):
            why = "it was sized for other traffic, or under another target"
        elif not result.devices and any(each.devices for each in sized):
            why = "its number of devices is unknown"
        else:
            ranked[name] = result
            continue
        notes.append(f"{name} is left out: {why}.")
    return ranked, notes


def _money(amount: float | None) -> str | None:
    return money(amount) if amount else None


COLUMNS: list[Column[Row]] = [
    Column("place", "Those that cost the same share a place.", lambda row: row.place),
    Column("configuration", "", lambda row: row.name),
    Column("replicas", "", lambda row: row.result.replicas),
    Column("devices", "", lambda row: row.result.devices),
    Column("requests/s a replica", "", lambda row: row.result.requests_per_s_per_replica),
    Column("holds", "", lambda row: f"x{row.result.headroom or 1:.3g}"),
    Column("cost a million", "", lambda row: _money(row.result.cost_per_million_tokens)),
    Column("at full load", "", lambda r: _money(r.result.cost_per_million_tokens_at_full_load)),
]
