"""The load of a trace, in which no request waits for the server to keep up."""

import asyncio
import time

import numpy as np

from kvfill.measure.backend import CacheReading, Replay
from kvfill.measure.engines.http.answers import Arrival, read_answers
from kvfill.measure.engines.http.load import TICK_SECONDS, LoadGenerator
from kvfill.measure.engines.http.observed import (
    ABORT_SECONDS,
    Observed,
    engine_step_ms,
    mean_gap,
    timeline_of,
)
from kvfill.measure.results.timer import gaps_between

# /metrics is read about so often in a window, and also whenever the load reaches a new height.
SCRAPES, NEW_HEIGHT = 30, 1.03
# A scrape holds up the front end, so it is left alone for so many times as long after each.
REST = 10
# A request that had been silent for so many of its mean gaps when time was up had stalled.
SILENT = 5
# A front end merges a few chunks whenever it takes in a long prompt. Up to this share of the tokens
# may go uncounted so, since having it count them would double its work.
UNCOUNTED = 0.005
# A burst is what fails a trial, so the client must keep up in its busiest tenth too.
CLIENT_PARTS = 10


def replayed(load: LoadGenerator, lead: float, num_workers: int) -> Replay:
    """Timing starts at `lead`. It may raise `UncountedTokens`."""
    front_ends, seconds = load.front_ends, 0.0

    async def keep_time(load: LoadGenerator) -> None:
        nonlocal seconds
        due, rests_until, highest = lead, lead, 0
        while load.now() < load.until and not load.is_over():
            now = load.now()
            is_wanted = now >= due or load.tokens_in_flight > NEW_HEIGHT * highest
            if is_wanted and now >= rests_until:
                highest = max(highest, load.tokens_in_flight)
                await load.scrape()
                due, rests_until = (
                    now + (load.until - lead) / SCRAPES,
                    now + REST * (load.now() - now),
                )
            await asyncio.sleep(min(TICK_SECONDS, load.until - load.now()))
        seconds = min(load.now(), load.until)
        await load.scrape()

    before = front_ends.metrics()
    load.run(keep_time)
    answers = read_answers(load, UNCOUNTED)
    if not (load.finished.all() or front_ends.has_metrics):
        time.sleep(ABORT_SECONDS / 4)
    after = front_ends.metrics(lambda now: now.num_requests <= before.num_requests)
    return _replay_of(Observed(load, answers, before, after), lead, seconds, num_workers)


def _replay_of(seen: Observed, lead: float, end: float, num_workers: int) -> Replay:
    load = seen.load
    for stream, has_ended in zip(seen.streams, load.finished, strict=True):
        if stream and not has_ended and end - stream[-1].time > SILENT * mean_gap(stream):
            stream.append(Arrival(end, 1, 1))
    timeline = timeline_of(seen.streams, seen.steps_per_chunk)
    replay = Replay(
        timeline=timeline,
        due_at=load.due_at,
        sent_at=load.sent_at,
        finished=load.finished,
        seconds=end,
        speculates=seen.steps_per_chunk is not None,
        preemptions=max(seen.of_ended.preemptions, int(seen.counted.total("num_preemptions"))),
        prefilled_tokens=seen.accounts.prefilled_tokens,
        fidelities=seen.accounts.fidelities,
        caveats=list(seen.caveats(gaps_between(timeline, lead, end), parts=CLIENT_PARTS)),
    )
    scraped = [pair for pair in zip(load.scrapes, seen.scraped, strict=True) if pair[1]]
    for scrape, now in scraped:
        usages = list(now.by("engine", "kv_cache_usage_perc").values())
        if usages:
            reading = scrape.answered_at, scrape.seconds, float(np.mean(usages)), max(usages)
            replay.readings.append(CacheReading(*reading))
    if scraped:
        (first, at_first), (last, at_last) = scraped[0], scraped[-1]
        within = at_last.since(at_first if lead else seen.before)
        seconds = last.answered_at - (first.answered_at if lead else 0)
        if within.has("kvfill_fill_seconds") and seconds:
            replay.fill_share = within.total("kvfill_fill_seconds") / num_workers / seconds
        replay.engine_step_ms = engine_step_ms(within)
    return replay
