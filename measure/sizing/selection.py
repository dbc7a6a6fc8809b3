"""Which windows and shares are worth a trial."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvfill.measure.sizing.latency import LatencyModel
from kvfill.measure.sizing.learning import Lesson
from kvfill.measure.sizing.plan import plan_of
from kvfill.measure.sizing.replica import UNKNOWN_CACHE, ReplicaModel
from kvfill.measure.sizing.result import Limit
from kvfill.measure.sizing.search import Share, Simulator, first_passing
from kvfill.measure.sizing.slo import SLO
from kvfill.measure.sizing.traffic import Traffic
from kvfill.measure.sizing.trials import Attempt, Setting

# A limit that the pool uses less of than this needs no trial of its own.
NEAR = 0.7
# Nor does one whose worst load is at most so many times what a trial has had.
COVERED = 1.1
# More traffic is tried in steps of this factor, if the pool is expected to hold a few of them.
GROWTH, LEAST_STEPS, MOST_HEADROOM = 1.05, 2, 32
FEW_REQUESTS = 10_000  # So few are all multiplied, and not only the worst windows.
# Of a window: how long a trial that is the same on every server runs before it is timed.
REPEATABLE_LEAD = 0.25


def attempt_at(simulator: Simulator, setting: Setting, share: Share | None = None) -> Attempt:
    share = share or simulator.hardest(setting.replicas, setting.limit)
    plan = plan_of(share, simulator.prefixes, simulator.model, simulator.slo)
    return Attempt(setting, plan, share.pool)


def limits_to_try(simulator: Simulator, replicas: int, seen: Sequence[Lesson]) -> Iterator[Limit]:
    """A limit that the server has not shown may lie anywhere beyond what it was seen to hold."""
    yield from simulator.targets
    if not simulator.slo.decodes:
        return
    windows, limits = simulator.windows(replicas), simulator.model.limits
    cache, requests = windows["peak_cache"].max(), windows["peak_requests"].max()
    if cache > NEAR or limits.cache_tokens == UNKNOWN_CACHE:
        fullest = max((limits.cache_share(*lesson.fullest) for lesson in seen), default=0)
        if cache > min(COVERED * fullest, (1 + fullest) / 2):
            yield "cache"
    slots = min(limits.slots, limits.most_open)
    if requests > NEAR * slots or slots == math.inf:
        most = max((lesson.peak_open for lesson in seen), default=0)
        if min(requests, slots) > COVERED * most + 1:
            yield "slots"


def attempt_at_full_load(simulator: Simulator, traffic: Traffic, replicas: int) -> Attempt | None:
    """With the most traffic that the pool is expected to hold around its worst windows."""
    starts = sorted({simulator.worst_start(replicas, limit) for limit in simulator.limits})
    reach = traffic.window
    near = [traffic.stretch(max(traffic.start, at - reach), at + reach) for at in starts]
    near = [stretch for stretch in near if len(stretch.arrivals)]
    busiest = simulator if len(traffic.arrivals) < FEW_REQUESTS else replace(simulator, parts=near)

    def fails(steps: int) -> bool:
        return not busiest.multiplied(round(GROWTH**steps, 2)).holds(replicas)

    most = int(math.log(MOST_HEADROOM, GROWTH))
    steps = (first_passing(fails, LEAST_STEPS, LEAST_STEPS, most) or most + 1) - 1
    if steps < LEAST_STEPS:
        return None
    multiple = round(GROWTH**steps, 2)
    fuller = busiest.multiplied(multiple)
    attempt = attempt_at(fuller, Setting(replicas, fuller.nearest_target(replicas), multiple))
    return attempt if attempt.fits_the_client else None


def repeatable_attempts(simulator: Simulator, replicas: int) -> Iterator[Attempt]:
    """The same on every server, since each token is taken to need the target's time.

    A step grows with the requests and with their contexts, so it takes the most of each.
    """
    pace, real = simulator.slo.seconds, simulator.model
    slo = SLO(2 * pace, None, False, simulator.slo.window)  # which no window fails
    model = ReplicaModel(LatencyModel.constant(pace), prefill=real.prefill and real.prefill.free())
    blind = replace(simulator, model=model, slo=slo)
    fullest = blind.hardest(replicas, "cache")
    shares: dict[Limit, Share] = {"first_token": fullest}
    if simulator.slo.decodes:
        shares = {"time": blind.hardest(replicas, "time")}
        if fullest.pool["peak_cache"] >= shares["time"].pool["peak_cache"] / NEAR:
            shares["cache"] = fullest
    slo, lead = slo._replace(first_token=simulator.slo.first_token), REPEATABLE_LEAD * slo.window
    for limit, share in shares.items():
        plan = plan_of(share, blind.prefixes, model, slo, lead, real.limits)
        yield Attempt(Setting(replicas, limit), plan, None)
