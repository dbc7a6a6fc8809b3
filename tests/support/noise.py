"""Sweeps of simulated noise, for counting how often `diff` fails."""

import random
import statistics

from kvfill.measure import KVFillError, diff, load
from kvfill.measure.sweep.starts import over_starts
from tests.support.scripted import RELEASED

TEMPLATE = load(RELEASED / "bench.json")


def figures(times):
    """A mean and a percentile, each with some noise of its own beside that of its repeat."""
    draw = random.Random(times[0])
    noise = (max(times) - min(times)) / sum(times)
    means, tails = ([ms * bell(draw, noise) * more for ms in times] for more in (1, 1.2))
    return {
        **{"tpot_ms_mean": statistics.fmean(means), "repeat_tpot_ms_mean": means},
        "tokens_per_s_per_user": 1000 / statistics.fmean(means),
        **{"percentile_ms": max(tails), "repeat_percentile_ms": tails},
    }


def result_of(repeats_by_batch, **fields):
    points = [
        TEMPLATE.points[0].model_copy(
            update={
                "batch": batch,
                "tpot_ms": statistics.median(times),
                "repeat_tpot_ms": times,
                "spread": None,
                **figures(times),
            }
        )
        for batch, times in enumerate(repeats_by_batch, 1)
    ]
    content = {"points": points, "skipped": [], "max_batch": [], "format_version": 2}
    return TEMPLATE.model_copy(update=content | fields)


def bell(draw, sigma):
    return draw.lognormvariate(0, sigma)


def spiky(draw, sigma):
    """One repeat in ten is disturbed, and takes up to half as long again."""
    return bell(draw, sigma) * (draw.uniform(1, 1.5) if draw.random() < 0.1 else 1)


def exit_code(a, b, limit):
    try:
        return 3 if diff(a, b, limit).failed else 0
    except KVFillError:
        return 1


def failure_rate(*given, **case):
    return shares_of_exits(*given, **case)[3]


def shares_of_exits(
    draw,
    trials,
    points,
    repeats=(3, 3),
    sigmas=(0.03, 0.03),
    noise=bell,
    slowdown=1.0,
    limit=0,
    starts=1,
    start_sigma=0,
):
    """A start moves all of its points together by `start_sigma`, and each by as much again."""

    def start(side, scale):
        scale *= bell(draw, start_sigma)
        levels = [scale * bell(draw, start_sigma) for _ in range(points)]
        return result_of(
            [[level * noise(draw, sigmas[side]) for _ in range(repeats[side])] for level in levels]
        )

    def sweep(side, scale):
        results = [start(side, scale) for _ in range(starts)]
        return over_starts(results) if starts > 1 else results[0]

    codes = [exit_code(sweep(0, 1), sweep(1, slowdown), limit) for _ in range(trials)]
    return {code: codes.count(code) / trials for code in (0, 1, 3)}
