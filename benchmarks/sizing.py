"""Holds the answers of `size` against a replay of the whole trace on a whole pool. Needs no vLLM.

The sizer sees one replica of `benchmarks.whole_pool`, through its tokens alone. Each path that is
given is one more kind of traffic: Mooncake's conversation trace, or Azure's of 2023.
"""

import argparse
import functools
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from benchmarks import traffic as kinds
from benchmarks.whole_pool import ROUTERS, Requests, replay_one, replay_pool
from kvfill.measure.backend import CacheReading, Replay, Timeline
from tests.support.pools import VirtualPool

MOST_REPLICAS = 400


class H200(VirtualPool):
    def replayed(self, requests, until, trial, read_at):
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
        self.seed = getattr(self, "seed", 0) + 1
        sent, finished, preemptions, row, when, usage = replay_one(
            Requests(*columns), until, self.seed
        )
        ones = np.ones(len(row), np.int64)
        timeline = Timeline(order[row], when, ones, ones.astype(float))
        seconds = when.max() if finished.all() else until
        used = usage[np.searchsorted(usage[:, 0], read_at, "right") - 1, 1]
        replay = Replay(timeline, sent[places], sent[places], finished[places], seconds)
        replay.preemptions, replay.readings = preemptions, [CacheReading(read_at, used)]
        return replay


class Truth:
    def __init__(self, traffic):
        requests = traffic.requests()
        until = requests.time[requests.time < np.inf].max() + 900

        @functools.cache
        def windows(replicas, router):
            return replay_pool(requests, replicas, router, until)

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


def estimates_against(result, traffic, truths, percentile):
    """Each estimate's name, its value and the truth."""
    estimates, target, router = result.estimates, traffic.target_ms, result.provenance.router

    def pair(needed, *question):
        truth = truths[needed.traffic_multiple or 1]
        asked = needed.max_tpot_ms or target, percentile, *question
        most = estimates.most_replicas
        true = truth.fewest(needed.router or router, needed.replicas, *asked, most=most)
        return needed.replicas or most + 1, true or most + 1

    yield from (("other routers", *pair(x)) for x in estimates.by_router if x.router != router)
    yield from (("more traffic", *pair(each)) for each in estimates.by_traffic)
    yield from (("other targets", *pair(x)) for x in estimates.by_target if x.max_tpot_ms != target)
    if len(estimates.by_hour) > 1:
        yield from (("hours", *pair(each, hour)) for hour, each in enumerate(estimates.by_hour))
    if down := estimates.one_replica_down:
        yield (
            "one down, ms",
            down.held_ms,
            truths[1].windows(down.replicas, router).worst_ms(percentile),
        )


def main():
    from benchmarks.measuring import print_headings, print_row  # It imports torch.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--kinds", nargs="*", choices=kinds.KINDS, default=kinds.KINDS)
    parser.add_argument("--routers", nargs="*", choices=ROUTERS, default=ROUTERS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-estimates", action="store_true", help="which take most of the time")
    args = parser.parse_args()
    traffics = {name: kinds.KINDS[name](np.random.default_rng(args.seed)) for name in args.kinds}
    traffics |= {path.name: kinds.public(path) for path in args.traces}
    cases, estimated = [], defaultdict(list)
    columns = [(router, percentile) for router in args.routers for percentile in (None, 99)]
    print("Each cell has the answer, the truth, and the trials.\n")
    print_headings("traffic", *(f"{router}, {'p99' if p else 'mean'}" for router, p in columns))
    for name, traffic in traffics.items():
        truths = {multiple: Truth(traffic.times(multiple)) for multiple in (1, 1.5, 2)}
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            path = traffic.write(Path(folder, "trace.jsonl"))
            for router, percentile in columns:
                settings = {"max_tpot_ms": traffic.target_ms, "percentile": percentile}
                result = H200(max_model_len=1 << 17).size(patch, path, router=router, **settings)
                true = truths[1].fewest(router, result.replicas, traffic.target_ms, percentile)
                cases.append((result.replicas, true, len(result.trials)))
                if router == ROUTERS[0] and result.estimates and not args.no_estimates:
                    for what, *pair in estimates_against(result, traffic, truths, percentile):
                        estimated[what].append((name, percentile, *pair))
        print_row(name, *("{} / {} ({})".format(*case) for case in cases[-len(columns) :]))
    off = [(answer, true) for answer, true, _ in cases if not is_within(answer, true, 0.1)]
    low = [(answer, true) for answer, true in off if answer and answer < (true or MOST_REPLICAS)]
    trials = [count for _, _, count in cases]
    print(f"\nWithin one replica or 10%: {len(cases) - len(off)} of {len(cases)}.")
    print(f"Further than that below the truth: {len(low)}.")
    print(f"Trials: a median of {statistics.median(trials):g}, and at most {max(trials)}.\n")
    print_headings("estimate", "within one replica or 15%", "the others")
    for what, rows in estimated.items():
        missed = [row for row in rows if not is_within(*row[2:], 0.15)]
        print_row(what, f"{len(rows) - len(missed)} of {len(rows)}", missed or "")


if __name__ == "__main__":
    main()
