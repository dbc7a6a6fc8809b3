"""What a trial's tokens show of the replica: its load at each step, and the time for each token."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.backend import Replay
from kvfill.measure.inputs.prefixes import prefixes_held
from kvfill.measure.inputs.trace_table import Floats, Ints
from kvfill.measure.results.timer import gaps_between
from kvfill.measure.sizing.latency import Steps
from kvfill.measure.sizing.plan import Plan
from kvfill.measure.sizing.replica import CacheUse, ReplicaModel
from kvfill.measure.sizing.slo import SLO, TALLY, WAIT_TOKENS, Tallies

# With speculation, what a step yields is taken over so many steps of requests at like batches.
STEPS_FOR_A_YIELD = 64
# A request was preempted if the others took this many steps between two of its own.
MISSED_STEPS = 2.5
SAMPLED_TOKENS = 40_000


class Load(NamedTuple):
    requests: int
    tokens: float  # in the cache


class Observation:
    def __init__(self, plan: Plan, replay: Replay, model: ReplicaModel, slo: SLO) -> None:
        self.plan, self.replay, self.slo = plan, replay, slo
        self._shares_prefixes = model.limits.shares_prefixes
        line, count = replay.timeline, len(plan.arrivals)
        self.stop = min(plan.lead + plan.seconds, max(replay.seconds, plan.lead))
        self.firsts, lasts = np.full(count, np.inf), np.zeros(count)
        np.minimum.at(self.firsts, line.request, line.time)
        np.maximum.at(lasts, line.request, line.time)
        self.ends = np.where(replay.finished, lasts, np.inf)
        self.is_refused = np.isin(np.arange(count), replay.refused)
        self.is_within = (replay.sent_at < self.stop) & (self.ends > plan.lead) & ~self.is_refused

        self.gaps = gaps = gaps_between(line, plan.lead, self.stop)
        steps = gaps.ms / 1000 / gaps.num_steps
        # The tokens of one step arrive a little apart.
        slack = np.minimum(steps, np.median(steps) if len(steps) else 0) / 4
        self.batches, self._contexts = self._batches(gaps.time - slack, gaps.time + slack)
        yields = _yields(self.batches, gaps.num_tokens, gaps.num_steps)
        self.token_seconds, self.tokens = steps / yields, gaps.num_steps * yields
        self.is_preempted = self._preempted(steps)
        self.waits, self.is_queued = self._waits(
            model, float(np.median(steps)) if len(steps) else 0
        )

        # Of those that arrive in the window. One with no first token has its wait so far.
        is_new = self.is_within & (replay.due_at >= plan.lead) & (np.arange(count) >= plan.num_warm)
        until = np.minimum(self.firsts, plan.lead + plan.seconds + plan.grace)
        self.ttfts = np.where(is_new & bool(plan.warm), until - replay.sent_at, np.nan)

        # As `vllm bench serve` has it: from a request's first token to its last.
        whole = gaps_between(line, -np.inf, self.stop)
        ms, tokens = (np.bincount(whole.request, x, count) for x in (whole.ms, whole.num_tokens))
        self.tpots = np.where(self.is_within & (tokens > 0), ms / 1000 / tokens.clip(1), np.nan)

    @property
    def peak_requests(self) -> int:
        return int(self.batches.max(initial=0))

    @property
    def peak_open(self) -> int:
        """Where they wait for their prefill, those count too."""
        if not self.plan.warm:
            return self.peak_requests
        sent = np.sort(self.replay.sent_at[self.is_within])
        ended = np.searchsorted(np.sort(self.ends[self.is_within]), sent)
        return int((np.arange(1, len(sent) + 1) - ended).max(initial=0))

    def times(self) -> tuple[Floats, Floats, Floats]:
        """Those that the target is about, how many each stands for, and when each was taken."""
        if not self.slo.of_requests:
            return self.token_seconds, self.tokens, self.gaps.time
        timed = ~np.isnan(self.tpots)
        return self.tpots[timed], np.ones(timed.sum()), self.ends[timed].clip(max=self.stop)

    def tally(self) -> Tallies:
        (seconds, counts, _), tally = self.times(), np.zeros(1, TALLY)
        tally["times"], tally["total_s"] = counts.sum(), counts @ seconds
        if self.slo.percentile and len(seconds):
            tally["percentile_s"] = percentile_of(seconds, counts, self.slo.percentile)
            tally["slow_times"] = counts[seconds > self.slo.seconds].sum()
        tally["tokens"] = self.gaps.num_tokens.sum()
        tally["requests"] = np.count_nonzero(~np.isnan(self.waits)) + self.is_refused.sum()
        tally["queued"], tally["refused"] = self.is_queued.sum(), self.is_refused.sum()
        tally["preemptions"] = self.replay.preemptions
        firsts = self.ttfts[~np.isnan(self.ttfts)]
        tally["first_tokens"], tally["first_total_s"] = len(firsts), firsts.sum()
        if self.slo.percentile and self.slo.first_token and len(firsts):
            ones = np.ones(len(firsts))
            tally["first_percentile_s"] = percentile_of(firsts, ones, self.slo.percentile)
            tally["slow_first_tokens"] = np.count_nonzero(firsts > self.slo.first_token)
        return tally

    def steps(self) -> Steps:
        """A sample of those that only decode. After a preemption, the batch is not known."""
        gaps = self.gaps
        has_prefill = self._prefills_between(gaps.time - gaps.ms / 1000, gaps.time)
        rows = np.flatnonzero((gaps.time < self._first_preemption()) & ~has_prefill)
        every = max(1, len(rows) // SAMPLED_TOKENS)
        rows = np.random.default_rng(0).permutation(rows)[::every]
        rows = rows[self.token_seconds[rows] > 0]
        batches = self.batches[rows]
        weights = every * self.gaps.num_steps[rows] / batches
        return Steps(batches, self._contexts[rows] / batches, self.token_seconds[rows], weights)

    def load_at(self, time: float) -> Load:
        line, arrivals = self.replay.timeline, self.plan.arrivals
        holds = (self.firsts <= time) & (self.ends >= time)
        made = line.num_tokens[(line.time <= time) & holds[line.request]].sum()
        tokens, seen = int(arrivals["prompt_len"][holds].sum() + made), set()
        sharing = arrivals[holds][["prefix", "copy"]].tolist() if self._shares_prefixes else []
        for prefix, copy in sharing:
            for key, shared in prefixes_held(self.plan.prefixes, prefix, copy):
                if key in seen:
                    tokens -= shared
                    break
                seen.add(key)
        return Load(int(holds.sum()), tokens)

    def fullest(self) -> Load:
        """Until the first preemption."""
        return self._fullest(self.gaps.time <= self._first_preemption())

    def cache_uses(self) -> list[CacheUse]:
        return [
            CacheUse(*self.load_at(time), share)
            for time, share in self.replay.readings
            if time < self._first_preemption() and not self._prefills_between(time, time)
        ]

    def denied(self) -> Load | None:
        """The load that the first request to wait too long would have made."""
        if not self.is_queued.any():
            return None
        first = int(self.is_queued.argmax())
        asked = max(self.replay.sent_at[first], self.plan.lead)
        load = self._fullest((self.gaps.time > asked) & (self.gaps.time < self.firsts[first]))
        if not load.requests:  # Nothing else went on either, so the server had paused.
            return None
        return Load(load.requests + 1, load.tokens + self.plan.arrivals["prompt_len"][first])

    def most_open(self) -> int | None:
        """The most requests that the server had when it refused another."""
        sent = np.where(self.is_refused, np.inf, self.replay.sent_at)
        times = self.replay.sent_at[self.is_refused]
        counts = [np.count_nonzero((sent <= time) & (self.ends > time)) for time in times]
        return max(1, int(np.median(counts))) if counts else None

    def _prefills_between(self, since: Floats | float, until: Floats | float) -> NDArray[np.bool_]:
        """Whether a request was then waiting for the first token of a real prefill."""
        computes = ~self.is_refused & bool(self.plan.warm)
        begun = np.searchsorted(np.sort(self.replay.sent_at[computes]), until)
        return np.asarray(begun > np.searchsorted(np.sort(self.firsts[computes]), since, "right"))

    def _fullest(self, among: NDArray[np.bool_]) -> Load:
        if not among.any():
            return Load(0, 0)
        return self.load_at(self.gaps.time[np.where(among, self._contexts, 0).argmax()])

    def _first_preemption(self) -> float:
        gaps = self.gaps
        return float((gaps.time - gaps.ms / 1000)[self.is_preempted].min(initial=np.inf))

    def _batches(self, since: Floats, until: Floats) -> tuple[Ints, Floats]:
        """The requests that got a token between these times, and the sum of their contexts."""
        line, prompts = self.replay.timeline, self.plan.arrivals["prompt_len"]
        totals = prompts + np.bincount(line.request, line.num_tokens, len(prompts))

        def until_then(times: Floats, values: Floats | Ints, moments: Floats) -> Floats:
            order = np.argsort(times, kind="stable")
            sums = np.append(0.0, np.cumsum(values[order]))
            return sums[np.searchsorted(times[order], moments)]

        ones = np.ones(len(prompts))
        batches = until_then(self.firsts, ones, until) - until_then(self.ends, ones, since)
        contexts = until_then(self.firsts, prompts, until) - until_then(self.ends, totals, since)
        contexts += until_then(line.time, line.num_tokens, since)
        return batches.astype(np.int64).clip(1), contexts.clip(1)

    def _preempted(self, steps: Floats) -> NDArray[np.bool_]:
        """For each gap. A pause of the whole server is none, since no other request goes on."""
        gaps, times = self.gaps, np.sort(self.replay.timeline.time)
        if not (self.replay.preemptions and len(steps)):
            return np.zeros(len(steps), bool)
        others = np.searchsorted(times, gaps.time) - np.searchsorted(times, gaps.time - steps)
        is_long = steps > MISSED_STEPS * np.median(steps)
        return np.asarray(is_long & (others > MISSED_STEPS * (self.batches - 1).clip(1)))

    def _waits(self, model: ReplicaModel, step: float) -> tuple[Floats, NDArray[np.bool_]]:
        """A wait counts for as long as it lay within the window."""
        plan, sent = self.plan, self.replay.sent_at
        began = np.minimum(self.firsts, self.stop)
        has_waited = self.is_within & (self.firsts > plan.lead)
        since = np.where(np.arange(len(sent)) < plan.num_warm, plan.lead, sent)
        # Filling is our own doing, so the time to fill it and those before it is allowed for.
        costs, order = model.seconds_to_admit(plan.arrivals["prompt_len"]), np.argsort(sent)
        spent, filled = np.cumsum(costs[order]), np.zeros(len(sent))
        filled[order] = spent + np.maximum.accumulate(sent[order] - spent + costs[order])
        allowed = max(self.slo.allowed_wait, WAIT_TOKENS * step) + step + costs
        is_queued = has_waited & (began > np.maximum(since, filled) + allowed)
        is_queued &= plan.warm is None  # With prefill, the first token has a target of its own.
        return np.where(has_waited, began - np.minimum(since, began), np.nan), is_queued


def percentile_of(values: Floats, weights: Floats, percentile: float) -> float:
    order = np.argsort(values)
    shares = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(shares, shares[-1] * (percentile / 100 - 1e-9))])


def _yields(batches: Ints, tokens: Ints, steps: Floats) -> Floats:
    """The tokens that a request gains in a step of that batch, which speculation varies."""
    steps_at = np.bincount(batches, steps)
    groups, group, so_far = np.zeros(len(steps_at), np.int64), 0, 0.0
    for batch, count in enumerate(steps_at):
        groups[batch], so_far = group, so_far + count
        if so_far >= STEPS_FOR_A_YIELD:
            group, so_far = group + 1, 0.0
    of_each = groups[batches]
    yields: Floats = np.bincount(of_each, tokens)[of_each] / np.bincount(of_each, steps)[of_each]
    return yields
