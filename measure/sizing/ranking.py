"""Ranks sizings of one trace by their cost, or else by their devices."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from kvfill.errors import KVFillError
from kvfill.measure.results.intervals import start_reach
from kvfill.measure.results.layout import Column, listed, share, table_of
from kvfill.measure.results.ranking import Candidate, Ranking, placed, tied_for_first
from kvfill.measure.sizing import pairs
from kvfill.measure.sizing.headlines import costs_of, deployment, lacking_an_answer
from kvfill.measure.sizing.result import PoolRole, SizeResult
from kvfill.measure.sizing.split import split_of
from kvfill.measure.sizing.words import limit_in_a_table, money, targets
from kvfill.text import counted

Sizings: TypeAlias = Mapping[str, SizeResult]
# Two results have the same traffic if its rates are this near.
SAME = 0.01
HALVES: tuple[PoolRole, ...] = ("prefill", "decode")


def scope_of(result: SizeResult) -> str:
    """The work that it is for."""
    role = result.provenance.role
    return role if role in HALVES else "whole"


def same_question(one: SizeResult, other: SizeResult) -> bool:
    """Whether they were sized for the same traffic under the same target."""
    ours, theirs = one.provenance, other.provenance
    targets = (ours.max_tpot_ms, theirs.max_tpot_ms), (ours.max_ttft_ms, theirs.max_ttft_ms)
    if any(a and b and a != b for a, b in targets) or ours.percentile != theirs.percentile:
        return False
    if scope_of(one) != scope_of(other) and "prefill" in (ours.role, theirs.role):
        # A prefill pool's rates are of another time, as its requests are short.
        asked = {"prompts", "rate", "window", "replicas"}
        return ours.model_dump(include=asked) == theirs.model_dump(include=asked)
    # Another model's tokenizer gives the same texts other lengths.
    is_retokenized = ours.model != theirs.model and ours.prompts == theirs.prompts
    *rates, load = (
        math.isclose(*pair, rel_tol=SAME)
        for pair in zip(_traffic(one), _traffic(other), strict=True)
    )
    if (ours.percentile_of, ours.replicas) != (theirs.percentile_of, theirs.replicas):
        return False
    if (
        ours.replicas
        and scope_of(one) == scope_of(other)
        and one.trials
        and other.trials
        and not pairs.have_the_same_requests(one, other)
    ):
        return False
    return all(rates) and (load or is_retokenized)


def _traffic(result: SizeResult) -> list[float]:
    """The last figure goes with the prompts' lengths."""
    each = result.traffic
    return [each.requests_per_s, each.tokens_per_s, each.window_s, sum(each.mean_loads)]


def require_alike(sizings: Sizings) -> None:
    (first, one), *others = sizings.items()
    for name, other in others:
        if not same_question(one, other):
            raise KVFillError(
                f"{first} and {name} were sized for different traffic or targets, or with other "
                "--replicas, so they do not compare"
            )


def rank_sizings(sizings: Sizings, max_tpot_ms: float | None = None) -> Ranking:
    """The best prefill pool and the best decode pool together compete with whole deployments."""
    if any(max_tpot_ms not in (None, each.provenance.max_tpot_ms) for each in sizings.values()):
        raise KVFillError(
            "a result of `size` holds only for its own target: leave out --max-tpot-ms"
        )
    scopes: dict[str, dict[str, SizeResult]] = {}
    for name, result in sizings.items():
        scopes.setdefault(scope_of(result), {})[name] = result
    are_given = all(each.provenance.replicas for each in sizings.values())
    rank = _rank_given_pools if are_given else _rank_alike
    if len(scopes) == 1:
        return rank(sizings)
    halves = {role: rank(scopes[role]) for role in HALVES if role in scopes}
    notes = [line for half in halves.values() for line in (*half.notes, *half.headlines)]
    wholes, names = scopes.get("whole", {}), {}
    best = {role: half.winners[0] for role, half in halves.items() if half.winners}
    if len(best) == len(HALVES) and not are_given:
        pair = " with ".join(best.values())
        names[pair] = list(best.values())
        wholes[pair] = split_of({role: sizings[name] for role, name in best.items()})
    if not wholes:
        return Ranking(sizings, list(best.values()), headlines=notes)
    ranking = rank(wholes)
    if not ranking.winners:
        ranking = replace(ranking, headlines=["No whole deployment was sized."])
    winners = [name for winner in ranking.winners for name in names.get(winner, [winner])]
    return replace(ranking, results=sizings, winners=winners, notes=[*notes, *ranking.notes])


def _rank_alike(sizings: Sizings) -> Ranking:
    """Among those that tie, the one that was seen to hold the most traffic comes first."""
    ranked, notes = _comparable(sizings, [each for each in sizings.values() if each.replicas])
    is_priced = all(_cost(each) for each in ranked.values())

    def price(result: SizeResult) -> float:
        return (_cost(result) if is_priced else None) or result.devices or result.replicas or 0

    rows = placed(
        Candidate(name, 1 / price(result), reach, reach, result)
        for name, result in sorted(ranked.items(), key=lambda each: -(each[1].headroom or 1))
        for reach in [start_reach(result.provenance.starts)]
    )
    if not rows:
        return Ranking(sizings, headlines=["No configuration was sized."], notes=notes)
    name, best, tied = rows[0].name, rows[0].item, tied_for_first(rows)
    verdict = f"{name} {'is the cheapest' if is_priced else 'needs the fewest devices'}"
    verdict = f"{listed(tied)} tie" if tied else verdict
    plans = {row.item.provenance.role: row.item for row in reversed(rows)}  # the best of each
    needs = ", or ".join(_plan(plans[role]) for role in sorted(plans))
    if "split" in plans:
        notes.append("A split deployment leaves out the transfer of KV between its pools.")
    return Ranking(
        sizings,
        [name],
        table=table_of(COLUMNS, rows, text_columns=2),
        headlines=[
            f"Under {targets(best.provenance)}, {verdict}.",
            f"The traffic takes {needs}." if len(plans) > 1 else f"{name} needs {needs}.",
        ],
        notes=notes,
        target=best.provenance.target,
    )


def _cost(result: SizeResult) -> float | None:
    return result.cost_per_million_tokens or result.cost_per_hour


def _plan(result: SizeResult) -> str:
    known = costs_of(result, by_the_month=False)
    return deployment(result, result.replicas or 0) + (f" at {listed(known)}" if known else "")


def _rank_given_pools(sizings: Sizings) -> Ranking:
    """By the time that the same requests take, against the first configuration."""
    ranked, notes = _comparable(sizings, [each for each in sizings.values() if pairs.timed(each)])
    times = pairs.timed(*ranked.values()) if ranked else []
    if not times:
        return Ranking(sizings, headlines=["No request was timed in each of them."], notes=notes)
    first_name, first = next(iter(ranked.items()))
    time = times[0]
    changes = {name: pairs.change_of(first, result, time) for name, result in ranked.items()}
    rows = placed(
        Candidate(name, 1 / (1 + change.estimate), reach, reach, ranked[name])
        for name, change in changes.items()
        for reach in [
            math.hypot(change.high - change.estimate, pairs.reach_of_starts(ranked[name], time))
        ]
    )

    def against_the_first(row: Candidate[SizeResult]) -> str | None:
        change = changes[row.name]
        words = f"{change.estimate:+.1%} ({change.low:+.1%} to {change.high:+.1%})"
        return None if row.name == first_name else words

    columns = [
        *COLUMNS[:2],
        Column("meets the target", "", lambda row: "yes" if row.item.replicas else "no"),
        Column("TTFT mean ms", "", lambda row: pairs.mean_ms(row.item, "ttft")),
        Column("request TPOT ms", "", lambda row: pairs.mean_ms(row.item, "tpot")),
        Column(f"against {first_name}", "", against_the_first),
        Column("hits", "", lambda row: share(row.item.prefix_hit_rate)),
        Column("preempted", "", lambda row: share(pairs.preempted_share(row.item))),
    ]
    tied, pool = tied_for_first(rows), counted(first.provenance.replicas or 0, "replica")
    verdict = f"{listed(tied)} tie" if tied else f"{rows[0].name} is the quickest"
    if tied and not first.provenance.starts and any(x.measurable for x in changes.values()):
        notes.append("One start of an engine can differ as much from another: --starts 3 tells.")
    return Ranking(
        sizings,
        [rows[0].name],
        table=table_of(columns, rows, text_columns=3),
        headlines=[f"On the same requests, with {pool}, {verdict}."],
        notes=notes,
        target=first.provenance.target,
    )


def _comparable(
    sizings: Sizings, sized: list[SizeResult]
) -> tuple[dict[str, SizeResult], list[str]]:
    """Those that can be ranked, and why each other cannot."""
    # One with a short --max-model-len was spared a part of the traffic.
    usual = max(
        sized,
        key=lambda one: (sum(same_question(one, x) for x in sized), one.traffic.tokens_per_s),
        default=None,
    )
    ranked, notes = {}, []
    for name, result in sizings.items():
        if not (usual and any(result is each for each in sized)):
            why = "its search was not finished"
            if result.provenance.replicas:
                why = "its trials timed no request"
            elif result.complete:
                lacking = next(x for x in result.pools.values() or [result] if not x.replicas)
                why = lacking_an_answer(lacking)
        elif not same_question(result, usual):
            why = "it was sized for other traffic, or under another target"
            if result.provenance.replicas:
                outcome = "holds" if result.replicas else "fails"
                why = f"its pool {outcome}, but on other requests, as behind another router"
        elif result.replicas and not result.devices and any(each.devices for each in sized):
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
    Column("TTFT p50 ms", "", lambda row: row.item.ttft_ms.p50 if row.item.ttft_ms else None),
    Column("hits", "", lambda row: share(row.item.prefix_hit_rate)),
    Column("decided by", "", lambda row: limit_in_a_table(row.item.deciding_limits)),
    Column("holds", "", lambda row: f"x{row.item.headroom or 1:.3g}"),
    Column("cost an hour", "", lambda row: _money(row.item.cost_per_hour)),
    Column("cost a million", "", lambda row: _money(row.item.cost_per_million_tokens)),
    Column("at full load", "", lambda r: _money(r.item.cost_per_million_tokens_at_full_load)),
]
