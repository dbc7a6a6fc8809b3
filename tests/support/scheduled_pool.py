"""A replica that prefills: vLLM's own scheduler, prefix cache and connector, on a virtual clock.

A step takes `step_ms`, `ms_per_request` for each request, and for each token that it computes
`ms_per_token` and `ms_per_pair` for each token before that one.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from kvfill.measure.backend import CacheReading, PrefillRules, Replay, Timeline, tail_params
from tests.support import groups as kv
from tests.support.pools import VirtualPool
from tests.support.rig import Rig


@dataclass
class ScheduledPool(VirtualPool):
    ms_per_token: float = 0.1
    ms_per_pair: float = 0.0
    token_budget: int = 512
    num_blocks: int = 4000
    groups: list = field(default_factory=lambda: [kv.attention(layers=1)])
    caches_prefixes: bool = True
    is_warmed: bool = True

    def __post_init__(self):
        self.rig = Rig(
            self.groups,
            {"strategy": "none"},
            num_blocks=self.num_blocks,
            prefix_caching=self.caches_prefixes,
            token_budget=self.token_budget,
        )
        self._salts = map(str, itertools.count())

    @property
    def prefill_rules(self):
        params = {"kv_transfer_params": {"kvfill": {"scheduler": True}}}
        request = self.rig.add(8, 1, {"extra_args": params})
        self.rig.run()
        return PrefillRules(**self.rig.receipts[request.request_id]["scheduler"])

    def play(self, schedule, lead, until, read_at, cached=(), grace=0):
        schedule, cached, salt = list(schedule), list(cached), next(self._salts)
        if math.isfinite(until):
            self.schedules.append(schedule)
        if cached and self.is_warmed:
            self.replayed(cached, math.inf, 0, 0, salt)
        return self.replayed(schedule, until, len(self.schedules), read_at, salt, lead, grace)

    def replayed(self, requests, until, trial, read_at, salt=None, lead=0, grace=0):
        rig, scheduler, count = self.rig, self.rig.scheduler, len(requests)
        due = sorted((r.at, index) for index, r in enumerate(requests) if r.after is None)
        followers = {r.after: index for index, r in enumerate(requests)}
        sent, finished, added = np.full(count, np.inf), np.zeros(count, bool), {}
        now, rows, readings, computed, hits, prompts = 0.0, [], [], np.zeros(count), 0, 0

        def awaits_a_first_token():
            return any(not request.num_output_tokens for _, request in added.values())

        while due or added:
            now = now if added else max(now, due[0][0])
            while due and due[0][0] <= now:
                at, index = heapq.heappop(due)
                if at < until:
                    each, sent[index] = requests[index], at
                    params = {"extra_args": tail_params(each.uncached, approximate=True) or None}
                    its_salt = salt or next(self._salts)
                    request = rig.add(each.prompt, each.output_len, params, cache_salt=its_salt)
                    added[request.request_id] = index, request
            if now >= until + grace or (now >= until and not awaits_a_first_token()):
                break
            step = rig.start_step()
            ms = self.step_ms + self.ms_per_request * len(step.num_scheduled_tokens)
            for name, tokens in step.num_scheduled_tokens.items():
                index, request = added[name]
                before = request.num_computed_tokens - tokens / 2
                ms += (tokens - 1) * (self.ms_per_token + self.ms_per_pair * before)
                computed[index] += tokens
            now += ms * self.slowdown(trial, len(added)) / 1000
            if now >= read_at and not readings:
                readings.append(CacheReading(now, scheduler.kv_cache_manager.usage))
            rig.finish_step(step)
            for name in step.sampling:
                index, request = added[name]
                if request.num_output_tokens == 1 and now > lead:
                    hits += request.num_prompt_tokens - computed[index]
                    prompts += request.num_prompt_tokens
                rows.append((index, now))
                if request.is_finished():
                    finished[added.pop(name)[0]] = True
                    if index in followers:
                        heapq.heappush(due, (now + requests[followers[index]].at, followers[index]))
        preemptions = sum(request.num_preemptions for _, request in added.values())
        preemptions += sum(each["recomputes"] for each in rig.receipts.values())
        for _, request in added.values():
            rig.abort(request)
        rig.run()
        rig.receipts.clear()
        request, time = np.array(rows).reshape(-1, 2).T
        ones = np.ones(len(time), int)
        timeline = Timeline(request.astype(int), time, ones, ones.astype(float))
        replay = Replay(timeline, sent, sent, finished, min(now, until), readings=readings)
        replay.preemptions, replay.prefix_hit_rate = (
            preemptions,
            hits / prompts if prompts else None,
        )
        return replay
