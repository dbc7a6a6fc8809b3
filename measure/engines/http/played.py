"""Plays a schedule, and gathers what receipts, metrics and the client's own clock say of it."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvfill.measure.backend import Played, Reading, Scheduled
from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.http.answers import Answer, Arrival, read_part, uncounted
from kvfill.measure.engines.http.caveats import ServerKind
from kvfill.measure.engines.http.front_ends import FrontEnds, Route
from kvfill.measure.engines.http.metrics import Metrics
from kvfill.measure.engines.http.observed import (
    BUSY,
    LATE,
    STEP_SECONDS,
    Accounts,
    timeline_of,
    without_bursts,
)
from kvfill.measure.engines.http.requests import Bodies, prompt_text
from kvfill.measure.engines.http.schedule import Schedule, Timed
from kvfill.measure.results.timer import gaps_between

# A request goes on for up to this long after a hang-up. Tokens beyond that are another client's.
ABORT_SECONDS, FOREIGN = 1.0, 0.02
# A request that had been silent for so many of its mean gaps when time was up had stalled.
SILENT = 5
# A front end merges a few chunks whenever it takes in a long prompt. Up to this share of the tokens
# may go uncounted so, since having it count them would double its work.
UNCOUNTED = 0.005


class Player:
    def __init__(
        self, front_ends: FrontEnds, bodies: Bodies, schedule: Iterable[Scheduled], num_workers: int
    ) -> None:
        self._front_ends, self._bodies, self._num_workers = front_ends, bodies, num_workers
        self._requests = [
            (each._replace(prompt=[]), prompt_text(each.prompt), len(each.prompt))
            for each in schedule
        ]

    def play(self, lead: float, until: float, counts_each_chunk: bool) -> Played:
        """It may raise `UncountedTokens`."""
        front_ends, timed = self._front_ends, []
        # Its requests share prefixes with each other, and with no earlier ones.
        salt = {"cache_salt": self._bodies.new_salt()}
        for each, text, length in self._requests:
            fields = self._bodies.streaming(each.output_len, counts_each_chunk) | salt
            # With no header, the server chooses the rank, as it would for its users.
            request = self._bodies.request(fields, text, Route(front_ends.clients[each.route], {}))
            timed.append(Timed(request, length, each.at, each.after))
        before, schedule = front_ends.metrics(), Schedule(front_ends, timed, lead, until)
        schedule.listen()
        answers = []
        for index, (each, _, _) in enumerate(self._requests):
            max_tokens = each.output_len if schedule.finished[index] else None
            answers.append(
                read_part(timed[index].request.client, schedule.reads[index], max_tokens)
            )
            schedule.reads[index].clear()
        if not (schedule.finished.all() or front_ends.has_metrics):
            time.sleep(ABORT_SECONDS / 4)
        after = front_ends.metrics(lambda now: now.num_requests <= before.num_requests)
        asked = np.array([each.output_len for each, _, _ in self._requests])[schedule.finished]
        if sum(abs(answer.uncounted) for answer in answers) > UNCOUNTED * asked.sum():
            raise uncounted(front_ends.first)
        lengths = [length for _, _, length in self._requests]
        return _played(schedule, answers, lengths, lead, (before, after), self._num_workers)


def _played(
    schedule: Schedule,
    answers: Sequence[Answer],
    lengths: Sequence[int],
    lead: float,
    metrics: tuple[Metrics, Metrics],
    num_workers: int,
) -> Played:
    """`metrics` are from before and after it, and may be empty."""
    (before, after), end = metrics, schedule.seconds
    counted = after.since(before)
    streams = [without_bursts(each.arrivals) if each.arrivals else [] for each in answers]
    _, tokens, chunks = np.array([(0, 0, 0), *itertools.chain(*streams)]).sum(axis=0)
    cut = [s for s, ended in zip(streams, schedule.finished, strict=True) if s and not ended]
    quickest = min(map(_mean_gap, filter(None, streams)), default=np.inf)
    unheard = np.count_nonzero(~schedule.finished) * (1 + ABORT_SECONDS / quickest)
    foreign = counted.total("generation_tokens") - tokens * (1 + FOREIGN) - unheard
    for stream in cut:
        if end - stream[-1].time > SILENT * _mean_gap(stream):
            stream.append(Arrival(end, 1, 1))

    steps_per_chunk = None
    if after.num_speculative_tokens:
        tokens_a_step = counted.total("generation_tokens") / max(
            1, counted.total(f"{STEP_SECONDS}_count") + np.count_nonzero(list(map(len, streams)))
        )
        steps_per_chunk = max(1.0, tokens / max(1, chunks) / max(1, tokens_a_step))
    timeline = timeline_of(streams, steps_per_chunk)

    # Only a request that ended has a receipt, and only the metrics know of the others.
    ended = np.flatnonzero(schedule.finished)
    of_ended = Accounts([answers[i] for i in ended], [lengths[i] for i in ended], counted)
    accounts = Accounts([], lengths, counted) if counted else of_ended
    if of_ended.receipts and not accounts.has_connector:
        accounts = of_ended
    scraped = [(each, now) for each in schedule.scrapes if (now := Metrics(*each.texts))]
    played = Played(
        timeline=timeline,
        due_at=schedule.due_at,
        sent_at=schedule.sent_at,
        finished=schedule.finished,
        seconds=end,
        speculates=steps_per_chunk is not None,
        preemptions=max(of_ended.preemptions, int(counted.total("num_preemptions"))),
        prefilled_tokens=accounts.prefilled_tokens,
        fidelities=accounts.fidelities,
    )
    for scrape, now in scraped:
        if usages := list(now.by("engine", "kv_cache_usage_perc").values()):
            usage = float(np.mean(usages))
            played.readings.append(Reading(scrape.answered_at, scrape.seconds, usage, max(usages)))
    if scraped:
        (first, at_first), (last, at_last) = scraped[0], scraped[-1]
        within = at_last.since(at_first if lead else before)
        seconds = last.answered_at - (first.answered_at if lead else 0)
        if within.has("kvfill_fill_seconds") and seconds:
            played.fill_share = within.total("kvfill_fill_seconds") / num_workers / seconds
        if (steps := within.total(f"{STEP_SECONDS}_count")) > 0:
            played.engine_step_ms = 1000 * within.total(f"{STEP_SECONDS}_sum") / steps
    if before.num_requests or foreign > 0:
        got = f", which got about {foreign:.0f} tokens" if foreign > 0 else ""
        played.caveats.append(ServerKind.FOREIGN_TRAFFIC(tokens=got))
    played.caveats += _of_the_client(schedule, streams, played, lead)
    return played


def _mean_gap(stream: Sequence[Arrival]) -> float:
    tokens = sum(each.num_chunks for each in stream[1:])
    return (stream[-1].time - stream[0].time) / tokens if tokens else np.inf


def _of_the_client(
    schedule: Schedule, streams: Sequence[Sequence[Arrival]], played: Played, lead: float
) -> Iterator[Caveat]:
    chunks = [each.num_chunks for each in itertools.chain(*streams) if each.time > lead]
    late = 1 - len(chunks) / sum(chunks) if chunks else 0.0
    # A burst is what fails a trial, so the client must keep up in its busiest tenth too.
    edges = np.linspace(lead, schedule.seconds, 11)
    busy = max(itertools.starmap(schedule.busy_share, itertools.pairwise(edges)))
    if busy > BUSY or late > LATE:
        who = "client" if busy > BUSY else "client, or something between it and the engine,"
        yield ServerKind.SLOW_CLIENT(who=who, busy=busy, late=late)
    elif gaps_between(played.timeline, lead, schedule.seconds).is_bunched:
        yield ServerKind.BUNCHED_TOKENS()
