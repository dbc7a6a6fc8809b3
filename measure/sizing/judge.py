"""From what came back in a trial to its figures, and whether it passed."""

import numpy as np
from numpy.typing import ArrayLike

from kvfill.measure.backend import Replay
from kvfill.measure.inputs.trace_table import Floats
from kvfill.measure.results.models import Target
from kvfill.measure.results.timer import gaps_between
from kvfill.measure.sizing.pace import PaceSample, Replica
from kvfill.measure.sizing.plan import Plan
from kvfill.measure.sizing.result import Failure, Moment, Spread, Trial

MOMENTS = 60
# The queue has grown once more than this share of the requests wait longer than admission takes.
QUEUED_SHARE = 0.05
# Beyond that, a wait may be a second, or a twentieth of a short window, and always a few tokens.
WAIT_SECONDS, WAIT_SHARE, WAIT_TOKENS = 1.0, 0.05, 5
# A gap of so many median ones was a preemption's, and says nothing of the pace.
SILENCE = 5


class TrialFigures:
    def __init__(self, plan: Plan, replay: Replay, replica: Replica, target: Target) -> None:
        self._plan, self._replay, self._target = plan, replay, target
        self._stop, line, count = plan.lead + plan.seconds, replay.timeline, len(plan.trace)
        self._firsts, self._lasts = np.full(count, np.inf), np.zeros(count)
        np.minimum.at(self._firsts, line.request, line.time)
        np.maximum.at(self._lasts, line.request, line.time)
        self._ends = np.where(replay.finished, self._lasts, np.inf)
        self._gaps = gaps_between(line, plan.lead, self._stop)

        # A wait that began before the window, or had not ended with it, counts as far as it went.
        self._is_within = (replay.sent_at < self._stop) & (self._ends > plan.lead)
        self._has_waited = self._is_within & (self._firsts > plan.lead)
        since = np.where(np.arange(count) < plan.num_warm, plan.lead, replay.sent_at)
        self._waits = np.minimum(self._firsts, self._stop) - since
        allowed = min(WAIT_SECONDS, WAIT_SHARE * plan.seconds)
        if len(self._gaps.ms):
            allowed = max(allowed, WAIT_TOKENS * self._gaps.ms.mean() / 1000)
        admission = 2 * replica.seconds_to_admit(plan.contexts.astype(np.float64))
        self._is_queued = self._has_waited & (self._waits > allowed + admission)

        # The requests that decode, and their contexts' tokens, after each arrival of tokens.
        totals = plan.contexts + np.bincount(line.request, line.num_tokens, count)
        times = np.concatenate([self._firsts, line.time, self._ends])
        order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
        self._times, ones = np.append(0, times[order]), np.ones(count)
        requests = np.concatenate([ones, np.zeros(len(line.time)), -ones])[order]
        tokens = np.concatenate([plan.contexts, line.num_tokens, -totals])[order]
        self._requests, self._tokens = (np.append(0, np.cumsum(x)) for x in (requests, tokens))
        self.peak_requests = int(self._requests.max())
        edges = np.linspace(plan.lead, min(self._stop, max(replay.seconds, plan.lead)), MOMENTS + 1)
        self._edges, self._moment = edges, np.searchsorted(edges[1:-1], self._gaps.time)

    def trial(self, replicas: int, multiple: float) -> Trial:
        plan, replay, gaps, count = self._plan, self._replay, self._gaps, len(self._plan.trace)
        mean_ms = held_ms = None
        if len(token_ms := self._token_ms()):
            mean_ms = float(gaps.ms.sum() / gaps.num_tokens.sum())
            held_ms = max(mean_ms, float(np.percentile(token_ms, self._target.percentile or 0)))
        failures: dict[Failure, bool] = {
            "target": held_ms is not None and held_ms > self._target.ms,
            "queue": self._is_queued.sum() > QUEUED_SHARE * self._has_waited.sum(),
            "preemption": replay.preemptions > 0,
        }
        with np.errstate(invalid="ignore"):
            ms, tokens = (np.bincount(gaps.request, x, count) for x in (gaps.ms, gaps.num_tokens))
            tpots = ms / tokens
        waits = np.where(self._has_waited, self._waits * 1000, np.nan)
        was_sent = replay.sent_at < self._stop
        lags = (replay.sent_at[was_sent] - replay.due_at[was_sent]) * 1000
        readings = [each for each in replay.readings if each.time >= plan.lead]
        usages = self._cache_usages()
        return Trial(
            replicas=replicas,
            traffic_multiple=multiple,
            passed=not any(failures.values()),
            failures=[name for name, failed in failures.items() if failed],
            start_s=plan.start,
            requests=int(self._is_within.sum()),
            warm_requests=plan.num_warm,
            peak_requests=self.peak_requests,
            queued_requests=int(self._is_queued.sum()),
            tokens_per_s=gaps.num_tokens.sum() / plan.seconds,
            timed_steps=round(float((gaps.num_steps / self._decoding_at(gaps.time).clip(1)).sum())),
            held_ms=held_ms,
            tpot_ms_mean=mean_ms,
            gap_ms=_spread(gaps.ms),
            request_tpot_ms=_spread(tpots),
            wait_ms=_spread(waits),
            send_lag_ms=_spread(lags),
            engine_step_ms=replay.engine_step_ms,
            acceptance_length=self._acceptance_length() if replay.speculates else None,
            cache_usage_peak=max((each.fullest for each in readings), default=None),
            cache_usage_mean=None if usages is None else usages.mean(),
            preemptions=replay.preemptions,
            prefilled_tokens=replay.prefilled_tokens,
            fidelity="+".join(sorted(replay.fidelities)) or None,
            fill_share=replay.fill_share,
            each_tpot_ms=_listed(tpots[self._is_within]),
            each_wait_ms=_listed(waits[self._is_within]),
            moments=self._moments(usages),
        )

    def samples(self) -> list[PaceSample]:
        """The pace at each moment, with the load that it was seen under."""
        gaps = self._gaps
        if not len(gaps.ms):
            return []
        step_ms = gaps.ms / gaps.num_steps
        longest = SILENCE * np.median(step_ms) if self._replay.preemptions else np.inf
        tokens = gaps.num_tokens * (step_ms < longest)
        # Within a step, since some requests end with it and others begin.
        rows = np.searchsorted(self._times, gaps.time - step_ms / 2000, "right") - 1
        weights = np.bincount(self._moment, tokens)
        means = [
            np.bincount(self._moment, values * tokens)[weights > 0] / weights[weights > 0]
            for values in (self._requests[rows], self._tokens[rows], gaps.ms / gaps.num_tokens)
        ]
        return [
            PaceSample(n, held, ms / 1000) for n, held, ms in zip(*means, strict=True) if ms > 0
        ]

    def cache_tokens(self) -> float | None:
        """How many tokens of such contexts would fill the cache, shared ones counted for each."""
        fullest = max(self._replay.readings, key=lambda each: each.fullest, default=None)
        if fullest is None or not fullest.fullest:
            return None
        tokens = self._tokens[np.searchsorted(self._times, fullest.time, "right") - 1]
        return float(tokens / fullest.fullest) or None

    def _acceptance_length(self) -> float:
        return float(max(1, self._gaps.num_tokens.sum()) / max(1, self._gaps.num_steps.sum()))

    def _token_ms(self) -> Floats:
        """Each step of each request, over the tokens that a step yields."""
        gaps = self._gaps
        step_ms = gaps.ms / gaps.num_steps
        if (readings := self._replay.readings) and len(step_ms):
            # A scrape holds up the front end, and a deployment does not get so many.
            took = np.median([each.seconds for each in readings])
            answered = np.array([*(each.time for each in readings), np.inf])
            is_held_up = answered[np.searchsorted(answered, gaps.time - took)] < gaps.time + took
            relieved = np.maximum(step_ms - 1000 * took, np.minimum(step_ms, np.median(step_ms)))
            step_ms = np.where(is_held_up, relieved, step_ms)
        steps = np.repeat(step_ms, np.rint(gaps.num_steps).astype(np.int64))
        return steps / self._acceptance_length()

    def _decoding_at(self, times: ArrayLike) -> Floats:
        decoding: Floats = self._requests[np.searchsorted(self._times, times, "right") - 1]
        return decoding

    def _cache_usages(self) -> Floats | None:
        """At each moment."""
        if not (readings := self._replay.readings):
            return None
        times, usages = zip(*((each.time, each.usage) for each in readings), strict=True)
        return np.asarray(np.interp((self._edges[1:] + self._edges[:-1]) / 2, times, usages))

    def _moments(self, usages: Floats | None) -> list[Moment]:
        middles, gaps = (self._edges[1:] + self._edges[:-1]) / 2, self._gaps
        sent, begun = (np.sort(each) for each in (self._replay.sent_at, self._firsts))
        waiting = np.searchsorted(sent, middles) - np.searchsorted(begun, middles)
        ms, tokens = (np.bincount(self._moment, x, MOMENTS) for x in (gaps.ms, gaps.num_tokens))
        return [
            Moment(
                time_s=round(time - self._plan.lead, 3),
                decoding=int(self._decoding_at(time)),
                waiting=int(waiting[index]),
                tpot_ms=round(ms[index] / tokens[index], 3) if tokens[index] else None,
                cache_usage=None if usages is None else round(usages[index], 4),
            )
            for index, time in enumerate(middles)
        ]


def _spread(values: Floats) -> Spread | None:
    if not len(values := values[~np.isnan(values)]):
        return None
    p50, p90, p99 = np.percentile(values, [50, 90, 99])
    return Spread(mean=values.mean(), p50=p50, p90=p90, p99=p99, max=values.max())


def _listed(values: Floats) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.round(3).tolist()]
