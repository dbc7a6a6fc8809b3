"""Ranks sizings of one trace by their cost, or else by their devices."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from kvfill.errors import KVFillError
from kvfill.measure.results.intervals import start_reach
from kvfill.measure.results.layout import Column, listed, table_of
from kvfill.measure.results.ranking import Candidate, Ranking, placed, tied_for_first
from kvfill.measure.sizing.report import money
from kvfill.measure.sizing.result import SizeResult
from kvfill.text import counted

Sizings: TypeAlias = Mapping[str, SizeResult]
# Two results have the same traffic if its rates are this near.
SAME = 0.01


def same_question(one: SizeResult, other: SizeResult) -> bool:
    """Whether they were sized for the same traffic under the same target."""
    ours, theirs = one.provenance, other.provenance
    # Another model's tokenizer gives the same texts other lengths.
    is_retokenized = ours.model != theirs.model and ours.prompts == theirs.prompts
    *rates, load = (
        math.isclose(*pair, rel_tol=SAME)
        for pair in zip(_traffic(one), _traffic(other), strict=True)
    )
    return ours.target == theirs.target and all(rates) and (load or is_retokenized)


def _traffic(result: SizeResult) -> list[float]:
    """The last figure goes with the prompts' lengths."""
    each = result.traffic
    return [each.requests_per_s, each.tokens_per_s, each.window_s, sum(each.mean_loads)]


def require_alike(sizings: Sizings) -> None:
    (first, one), *others = sizings.items()
    for name, other in others:
        if not same_question(one, other):
            raise KVFillError(
                f"{first} and {name} were sized for different traffic or targets, so they do not "
                "compare"
            )


def rank_sizings(sizings: Sizings, max_tpot_ms: float | None = None) -> Ranking:
    """Among those that tie, the one that was seen to hold the most traffic comes first."""
    if any(max_tpot_ms not in (None, each.provenance.max_tpot_ms) for each in sizings.values()):
        raise KVFillError(
            "a result of `size` holds only for its own target: leave out --max-tpot-ms"
        )
    ranked, notes = _comparable(sizings)
    is_priced = all(each.cost_per_million_tokens for each in ranked.values())

    def price(result: SizeResult) -> float:
        cost = result.cost_per_million_tokens if is_priced else None
        return cost or result.devices or result.replicas or 0

    rows = placed(
        Candidate(name, 1 / price(result), reach, reach, result)
        for name, result in sorted(ranked.items(), key=lambda each: -(each[1].headroom or 1))
        for reach in [start_reach(result.provenance.starts)]
    )
    if not rows:
        return Ranking(sizings, headlines=["No configuration was sized."], notes=notes)
    name, best, tied = rows[0].name, rows[0].item, tied_for_first(rows)
    needs = f"{name} needs {counted(best.replicas or 0, 'replica')}"
    needs += f" ({counted(best.devices, 'device')})" if best.devices else ""
    if is_priced:
        needs += f", at {money(price(best))} for a million output tokens"
    verdict = f"{name} {'is the cheapest' if is_priced else 'needs the fewest devices'}"
    verdict = f"{listed(tied)} tie" if tied else verdict
    return Ranking(
        sizings,
        [name],
        table=table_of(COLUMNS, rows, text_columns=2),
        headlines=[f"Under {best.provenance.target}, {verdict}. {needs}."],
        notes=notes,
        target=best.provenance.target,
    )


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


COLUMNS: list[Column[Candidate[SizeResult]]] = [
    Column("place", "Those that noise could swap share a place.", lambda row: row.place),
    Column("configuration", "", lambda row: row.name),
    Column("replicas", "", lambda row: row.item.replicas),
    Column("devices", "", lambda row: row.item.devices),
    Column("requests/s a replica", "", lambda row: row.item.requests_per_s_per_replica),
    Column("holds", "", lambda row: f"x{row.item.headroom or 1:.3g}"),
    Column("cost a million", "", lambda row: _money(row.item.cost_per_million_tokens)),
    Column("at full load", "", lambda r: _money(r.item.cost_per_million_tokens_at_full_load)),
]
