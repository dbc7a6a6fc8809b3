"""The load of a trace, in which no request waits for the server to keep up."""

import asyncio
import time

from kvfill.measure.backend import CacheReading, Replay
from kvfill.measure.engines.http.answers import Arrival, read_answers
from kvfill.measure.engines.http.load import TICK_SECONDS, LoadGenerator
from kvfill.measure.engines.http.metrics import Metrics
from kvfill.measure.engines.http.observed import (
    ABORT_SECONDS,
    BUSY,
    Observed,
    engine_step_ms,
    mean_gap,
    timeline_of,
)
from kvfill.measure.results.timer import gaps_between

# /metrics is read so long before the window opens, since a scrape holds up the front end.
SCRAPE_SECONDS = 0.2
# A request that had been silent for so many of its mean gaps when time was up had stalled.
SILENT = 5
# A front end merges a few chunks whenever it takes in a long prompt. Up to this share of the tokens
# may go uncounted so, since having it count them would double its work.
UNCOUNTED = 0.005
# A burst is what fails a trial, so the client must keep up in its busiest tenth too.
CLIENT_PARTS = 10


def replayed(
    load: LoadGenerator, lead: float, read_at: float, num_workers: int, grace: float
) -> Replay:
    """Timing starts at `lead`. It may raise `UncountedTokens`."""
    front_ends, seconds = load.front_ends, 0.0

    async def sleep_until(moment: float) -> None:
        while load.now() < moment and not load.is_over():
            await asyncio.sleep(min(TICK_SECONDS, moment - load.now()))

    async def keep_time(load: LoadGenerator) -> None:
        nonlocal seconds
        for moment in (lead - SCRAPE_SECONDS, read_at):
            await sleep_until(min(moment, load.until))
            if moment > 0:
                await load.scrape()
        await sleep_until(load.until)
        seconds = min(load.now(), load.until)
        while load.num_started + len(load.refused) < load.num_sent and load.now() < seconds + grace:
            await asyncio.sleep(TICK_SECONDS)
        await load.scrape()
        # A server that has hung would look merely slow. It is an error unless it goes on.
        while not load.is_idle() and load.heard_at < seconds:
            await asyncio.sleep(TICK_SECONDS)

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
        stream[1:] = [arrival for arrival in stream[1:] if has_ended or arrival.time <= end]
        if stream and not has_ended and end - stream[-1].time > SILENT * mean_gap(stream):
            stream.append(Arrival(end, 1, 1))
    timeline = timeline_of(seen.streams, seen.steps_per_chunk)
    gaps = gaps_between(timeline, lead, end)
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
        refused=load.refused,
        client_was_slow=seen.busy_share(gaps, CLIENT_PARTS) > BUSY,
        caveats=list(seen.caveats(gaps, parts=CLIENT_PARTS)),
    )
    scraped = [pair for pair in zip(load.scrapes, seen.scraped, strict=True) if pair[1]]
    for scrape, now in scraped:
        usages = list(now.by("engine", "kv_cache_usage_perc").values())
        if usages:
            replay.readings.append(CacheReading(scrape.answered_at, max(usages)))
    if scraped:
        (first, at_first), (last, at_last) = scraped[0], scraped[-1]
        is_warm = first.answered_at < lead
        within = at_last.since(at_first if is_warm else seen.before)
        seconds = last.answered_at - (first.answered_at if is_warm else 0)
        if within.has("kvfill_fill_seconds") and seconds:
            replay.fill_share = within.total("kvfill_fill_seconds") / num_workers / seconds
        replay.engine_step_ms = engine_step_ms(within)
        replay.prefix_hit_rate = _hit_rate(within)
    return replay


def _hit_rate(risen: Metrics) -> float | None:
    """vLLM counts a prompt's tokens with its first output token."""
    tokens = risen.by("source", "prompt_tokens_by_source")
    hits, computed = tokens.get("local_cache_hit", 0), tokens.get("local_compute", 0)
    return hits / (hits + computed) if computed else None
