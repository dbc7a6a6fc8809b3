"""The load of a batch, which is timed while all of it decodes."""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from kvfill.measure.backend import DraftEvent, Run, Timeline
from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.http.caveats import ServerKind
from kvfill.measure.engines.http.load import LoadGenerator
from kvfill.measure.engines.http.metrics import Metrics
from kvfill.measure.engines.http.observed import Observed, engine_step_ms, timeline_of
from kvfill.measure.engines.http.ranks import lengths_by_rank
from kvfill.measure.results.timer import Gaps, steady_window

# How much slower or fuller than another one request or rank may be.
UNEVEN = 1.15
# How far contexts may grow before the timing starts.
GROWTH = 0.1


async def together(load: LoadGenerator) -> None:
    """If a request ends before all have begun, it hangs up once one more begins.

    That tells a limit from a slow admission.
    """
    await load.wait_until(
        lambda: load.num_started == load.num_due or load.stagger or load.is_over()
    )
    if load.stagger:
        return
    # Just outside the timed steps, since a scrape holds up the front end.
    await load.scrape()
    await load.wait_until(lambda: load.num_ended)
    await load.scrape()
    await load.wait_until(load.is_over)


class ObservedBatch(Observed):
    @cached_property
    def _timeline(self) -> Timeline:
        timeline = timeline_of(self.streams, self.steps_per_chunk, self.accounts.preemptions > 0)
        scrapes = self.load.scrapes
        return timeline._replace(not_before=scrapes[0].answered_at if scrapes else 0.0)

    @cached_property
    def _gaps(self) -> Gaps | None:
        return steady_window(self._timeline, len(self.lengths))

    @property
    def timed_tokens(self) -> int:
        """The fewest that a request got while all were decoding."""
        gaps = self._gaps
        return int(gaps.of_each_request(gaps.num_tokens).min()) if gaps else 0

    def to_run(self, num_workers: int, output_len: int) -> Run:
        run = Run(
            token_ids=[answer.token_ids for answer in self.answers],
            timeline=self._timeline,
            sent_at=self.load.began_at,
            prefilled_tokens=self.accounts.prefilled_tokens,
            preemptions=self.accounts.preemptions,
            fidelities=self.accounts.fidelities,
            fill_ms=self.accounts.fill_ms(num_workers),
        )
        if self._gaps is None:
            return run
        at_start, at_end = self.scraped or (Metrics(), Metrics())
        run.caveats = list(self.caveats(self._gaps, at_start.num_requests - len(self.lengths)))
        is_alone = all(each.kind != ServerKind.FOREIGN_TRAFFIC.kind for each in run.caveats)
        run.caveats += self._of_the_batch(self._gaps, output_len, is_alone)
        # The metrics count drafts over the whole run, and not by the step.
        drafted = int(self.counted.total("spec_decode_num_draft_tokens"))
        accepted = int(self.counted.total("spec_decode_num_accepted_tokens"))
        run.drafts = [DraftEvent(self._gaps.end, drafted, accepted)]
        run.engine_step_ms = engine_step_ms(at_end.since(at_start))
        usages = list(at_start.by("engine", "kv_cache_usage_perc").values())
        # A batch that ended before the answer came has already freed its blocks.
        if usages and at_start.num_requests >= len(self.lengths):
            run.cache_usage = float(np.mean(usages))
        return run

    def _of_the_batch(self, gaps: Gaps, output_len: int, is_alone: bool) -> Iterator[Caveat]:
        batch, imbalance = len(self.lengths), self._imbalance()
        if imbalance and is_alone:
            yield ServerKind.UNEVEN_RANKS(loads=imbalance)
        steps = gaps.of_each_request(gaps.ms) / gaps.of_each_request(gaps.num_steps)
        if steps.max() > UNEVEN * steps.min() and not gaps.is_bunched:
            yield ServerKind.UNEVEN_PACE(least=steps.min(), most=steps.max())
        arrivals = itertools.chain(*self.streams)
        grown = sum(each.num_tokens for each in arrivals if each.time <= gaps.start) / batch
        if grown > max(output_len, GROWTH * sum(self.lengths) / batch):
            yield ServerKind.CONTEXTS_GREW(tokens=grown)

    def _imbalance(self) -> str | None:
        counts = self.counted.by("engine", "request_success")
        if len(counts) > 1 and max(counts.values()) > min(counts.values()):
            return f"served {', '.join(f'{count:g}' for count in counts.values())} requests"
        loads = [sum(each) for each in lengths_by_rank(self.lengths, self.before.num_ranks)]
        if max(loads) > UNEVEN * min(loads):
            return f"hold from {min(loads)} to {max(loads)} tokens"
        return None
