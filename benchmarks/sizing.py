"""Holds the answers of `size` against a replay of the whole trace on a whole pool. Needs no vLLM.

The sizer sees one replica of `benchmarks.whole_pool` or `benchmarks.prefilling_pool`, through its
tokens alone. Each path that is given is one more kind of traffic: Mooncake's conversation trace, or
Azure's of 2023.
"""

import argparse
import functools
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks import prefilling_pool
from benchmarks import traffic as kinds
from benchmarks.prefilling_pool import BLOCK, BUDGET, alone_ms
from benchmarks.whole_pool import OF_REQUESTS, ROUTERS, Requests, replay_one, replay_pool
from kvfill.measure.backend import CacheReading, PrefillRules, Replay, Timeline
from tests.support.pools import VirtualPool

MOST_REPLICAS = 400
WARMED = 1e4  # seconds, by when the fills of a warm cache are over
STATISTICS = {
    None: {},
    99: {"percentile": 99},
    OF_REQUESTS: {"percentile": 99, "percentile_of": "requests"},
}


class Case(NamedTuple):
    answer: int | None
    truth: int | None
    trials: int


class H200(VirtualPool):
    caches_prefixes = False
    prefill_rules = PrefillRules(BUDGET, BUDGET, BLOCK, True, False, 1)
    seed = 0

    def replayed(self, requests, until, trial, read_at):
        arrays, order, places = _as_arrays(requests)
        self.seed += 1
        sent, finished, preemptions, row, when, usage = replay_one(arrays, until, self.seed)
        replay = _replay_of(sent[places], finished[places], order[row], when, until)
        used = usage[np.searchsorted(usage[:, 0], read_at, "right") - 1, 1]
        replay.preemptions, replay.readings = preemptions, [CacheReading(read_at, used)]
        return replay

    def play(self, schedule, lead, until, read_at, cached=(), grace=0):
        schedule, cached = (list(map(_with_keys, each)) for each in (schedule, cached))
        if schedule[0].uncached is None:
            return self.replayed(schedule, until, 0, read_at)
        count, self.seed = len(cached), self.seed + 1
        timed = [
            x._replace(at=x.at + WARMED) if x.after is None else x._replace(after=x.after + count)
            for x in schedule
        ]
        arrays, order, places = _as_arrays(requests := [*cached, *timed])
        keys = [requests[row].prompt.keys for row in order]
        firsts = np.cumsum([0, *map(len, keys)])
        uncached = np.array([requests[row].uncached for row in order])
        prompts = prefilling_pool.Prompts(np.concatenate(keys), firsts, uncached)
        sent, finished, hit, preempted, row, when = prefilling_pool.replay_one(
            arrays, prompts, WARMED + until + grace, self.seed
        )
        row, when, places = order[row] - count, when - WARMED, places[count:]
        is_first = np.isin(np.arange(len(row)), np.unique(row, return_index=True)[1])
        is_heard = (row >= 0) & (is_first | (when < until))
        tokens = np.bincount(row[is_heard], minlength=len(places))
        finished = finished[places] & (tokens == arrays.output[places])
        sent = np.where(sent[places] - WARMED < until, sent[places] - WARMED, np.inf)
        replay = _replay_of(sent, finished, row[is_heard], when[is_heard], until)
        counted = places[row[is_heard & is_first & (when > lead)]]
        replay.prefix_hit_rate = hit[counted].sum() / max(1, arrays.prompt[counted].sum())
        replay.preemptions = int(np.count_nonzero(preempted < WARMED + until))
        return replay


@dataclass
class Keyed:
    """A prompt, by a hash of each of its blocks."""

    length: int
    keys: np.ndarray

    def __len__(self):
        return self.length


def _with_keys(request):
    tokens = np.array(request.prompt if request.uncached else (), np.uint64)
    weights = np.cumprod(np.full(len(tokens), 0x9E3779B97F4A7C15, np.uint64))
    keys = (np.cumsum((tokens + 1) * weights)[BLOCK - 1 :: BLOCK] >> 1).astype(np.int64)
    return request._replace(prompt=Keyed(len(request.prompt), keys))


def _as_arrays(requests):
    """In the order of their times. Also that order, and each one's place in it."""
    rows = np.arange(len(requests))
    at, follower = np.array([each.at for each in requests], float), np.full(len(rows), -1)
    time = np.where([each.after is None for each in requests], at, np.inf)
    order = np.argsort(time, kind="stable")
    places = np.argsort(order)
    for row, each in enumerate(requests):
        if each.after is not None:
            follower[each.after] = places[row]
    lengths = np.array([(len(each.prompt), each.output_len) for each in requests]).T
    columns = (column[order] for column in (time, *lengths, rows, follower, at))
    return Requests(*columns), order, places


def _replay_of(sent, finished, row, when, until):
    ones = np.ones(len(row), np.int64)
    seconds = min(until, when.max()) if finished.all() else until
    return Replay(Timeline(row, when, ones, ones.astype(float)), sent, sent, finished, seconds)


class Truth:
    def __init__(self, traffic, role="decode", tpot_ms=None):
        requests = traffic.requests()
        until = requests.time[requests.time < np.inf].max() + 900
        prompts = None if role == "decode" else traffic.prompts()
        if role == "prefill":  # A turn still waits for the one before to be decoded.
            delay, leads = requests.delay.copy(), requests.follower >= 0
            delay[requests.follower[leads]] += (requests.output[leads] - 1) * tpot_ms / 1000
            requests = requests._replace(output=np.ones_like(requests.output), delay=delay)

        @functools.cache
        def windows(replicas, router):
            if prompts is None:
                return replay_pool(requests, replicas, router, until)
            return prefilling_pool.replay_pool(requests, prompts, replicas, router, until)

        self.windows = windows

    def fewest(self, router, near, *question, most=MOST_REPLICAS):
        """The fewest that hold. `near` only says where to begin."""

        def holds(replicas):
            return self.windows(replicas, router).hold(*question)

        replicas = min(near or most, most)
        while not holds(replicas):
            if replicas == most:
                return None
            replicas = min(replicas + 1 + replicas // 8, most)
        fewer = replicas - 1
        while fewer >= max(1, 0.85 * replicas - 2):
            replicas, fewer = fewer if holds(fewer) else replicas, fewer - 1
        return replicas


def is_within(answer, truth, share):
    answer, truth = (min(each or MOST_REPLICAS, MOST_REPLICAS) for each in (answer, truth))
    return abs(answer - truth) <= max(1, share * truth)


def targets_of(traffic, role, percentile):
    """A replica that does both has steps of 200 ms, so it gets a looser target for a token."""
    if role == "decode":
        return {"max_tpot_ms": traffic.target_ms}
    minutes = (traffic.time[traffic.time < np.inf] // 60).astype(int)
    counts = np.bincount(minutes).clip(20)
    longest_mean = (np.bincount(minutes, traffic.prompt[traffic.time < np.inf]) / counts).max()
    slowest = max(np.percentile(traffic.prompt, 99.9 if percentile else 90), longest_mean)
    of_both = {None: 2 * traffic.target_ms, 99: 200, OF_REQUESTS: 5 * traffic.target_ms}
    tpot_ms = of_both[percentile] if role == "both" else traffic.target_ms
    return {"max_tpot_ms": tpot_ms, "max_ttft_ms": round(2 * alone_ms(slowest) + 200)}


def target_of(asked):
    return (asked.max_tpot_ms, asked.max_ttft_ms) if asked.max_ttft_ms else asked.max_tpot_ms


def percentile_of(asked):
    return OF_REQUESTS if asked.percentile_of == "requests" else asked.percentile


def estimates_against(result, truths):
    """Each estimate's name, its value and the truth."""
    estimates, asked = result.estimates, result.provenance
    target, router, percentile = target_of(asked), asked.router, percentile_of(asked)

    def pair(needed, *hour):
        truth, most = truths(needed.traffic_multiple or 1), estimates.most_replicas
        question = target_of(needed) or target, percentile, *hour
        true = truth.fewest(needed.router or router, needed.replicas, *question, most=most)
        return needed.replicas or most + 1, true or most + 1

    yield from (("other routers", *pair(x)) for x in estimates.by_router if x.router != router)
    yield from (("more traffic", *pair(each)) for each in estimates.by_traffic)
    yield from (("other targets", *pair(x)) for x in estimates.by_target if target_of(x) != target)
    if len(estimates.by_hour) > 1:
        yield from (("hours", *pair(each, hour)) for hour, each in enumerate(estimates.by_hour))
    if down := estimates.one_replica_down:
        true = truths(1).windows(down.replicas, router).worst_ms(percentile)
        yield "one down, ms", down.held_ttft_ms or down.held_ms, true


def answers_for(traffic, role, columns, with_estimates):
    """For each column and each pool: its role, its case, and its estimates."""

    @functools.cache
    def truths(role, multiple):
        return Truth(traffic.times(multiple), role, traffic.target_ms)

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        path = traffic.write(Path(folder, "trace.jsonl"))
        for router, percentile in columns:
            settings = targets_of(traffic, role, percentile) | STATISTICS[percentile]
            server = H200(max_model_len=1 << 17)
            server.caches_prefixes = role != "decode"
            result = server.size(patch, path, router=router, role=role, **settings)
            for pool in result.pools.values() or [result]:
                asked = pool.provenance
                its = functools.partial(truths, asked.role)
                true = its(1).fewest(router, pool.replicas, target_of(asked), percentile)
                is_checked = with_estimates and router == ROUTERS[0] and pool.estimates
                estimates = list(estimates_against(pool, its)) if is_checked else []
                yield asked.role, Case(pool.replicas, true, len(pool.trials)), estimates


def main():
    from benchmarks.measuring import print_headings, print_row  # It imports torch.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--role", choices=["decode", "prefill", "both", "split"], default="decode")
    parser.add_argument("--kinds", nargs="*", choices=kinds.KINDS, default=kinds.KINDS)
    parser.add_argument("--routers", nargs="*", choices=ROUTERS, default=ROUTERS)
    parser.add_argument("--of-requests", action="store_true", help="the p99 of their own TPOT")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-estimates", action="store_true", help="which take most of the time")
    args = parser.parse_args()
    traffics = {name: kinds.KINDS[name](np.random.default_rng(args.seed)) for name in args.kinds}
    if args.role != "decode" and (large := traffics.get("60 replicas")):  # Half needs as many.
        traffics["60 replicas"] = kinds.Traffic(large.target_ms, *(x[::2] for x in large[1:4]))
    # Only a pool that prefills is replayed with a prefix cache.
    traffics |= {path.name: kinds.public(path, args.role != "decode") for path in args.traces}
    cases, estimated = defaultdict(list), defaultdict(list)
    percentiles = [OF_REQUESTS] if args.of_requests else [None, 99]
    columns = [(router, percentile) for router in args.routers for percentile in percentiles]
    print("Each cell has the answer, the truth, and the trials.\n")
    names = {None: "mean", 99: "p99", OF_REQUESTS: "p99 of requests"}
    print_headings("traffic", *(f"{router}, {names[each]}" for router, each in columns))
    for name, traffic in traffics.items():
        for role, case, estimates in answers_for(
            traffic, args.role, columns, not args.no_estimates
        ):
            cases[role].append(case)
            for what, *pair in estimates:
                estimated[f"{role}: {what}"].append((name, *pair))
        for role, its in cases.items():
            print_row(f"{name}, {role}", *("{} / {} ({})".format(*x) for x in its[-len(columns) :]))
    for role, its in cases.items():
        off = [case for case in its if not is_within(case.answer, case.truth, 0.1)]
        low = [x for x in off if x.answer and x.answer < (x.truth or MOST_REPLICAS)]
        trials = [case.trials for case in its]
        print(f"\n{role}: within one replica or 10%: {len(its) - len(off)} of {len(its)}.")
        print(f"Further than that below the truth: {len(low)}.")
        print(f"Trials: a median of {statistics.median(trials):g}, and at most {max(trials)}.\n")
    print_headings("estimate", "within one replica or 15%", "the others")
    for what, rows in estimated.items():
        missed = [row for row in rows if not is_within(*row[1:], 0.15)]
        print_row(what, f"{len(rows) - len(missed)} of {len(rows)}", missed or "")


if __name__ == "__main__":
    main()
