"""Measures the cost of prefill with one request at a time, whose past is filled."""

import math

import numpy as np

from kvfill.errors import KVFillError
from kvfill.measure.backend import PrefillRules, Scheduled, TrafficBackend
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.sizing.latency import LatencyModel
from kvfill.measure.sizing.prefill import PrefillModel

REPEATS = 3
SMALLEST_CHUNK = 32
# Of the longest prompt.
CONTEXTS = (1 / 16, 1 / 4, 1)


def prefill_rules_of(backend: TrafficBackend, workload: Workload) -> PrefillRules:
    if backend.prefill_rules is None or workload.may_prefill:
        raise KVFillError(
            "a replica that prefills is tried on a prefix cache that kvfill fills, so it needs "
            "this release's connector, with a strategy that fills every prompt"
        )
    return backend.prefill_rules


def calibrate_prefill(
    backend: TrafficBackend,
    workload: Workload,
    rules: PrefillRules,
    latency: LatencyModel,
    longest: int,
    target: float,
) -> PrefillModel:
    """Chunks double until one fills a step, or alone misses the `target` for a first token."""
    filled: dict[int, float] = {}

    def added(length: int, uncached: int) -> float:
        """What the chunk adds to a step that has only the prompt's last token."""
        computed, filled[length] = _first_tokens(backend, workload, length, uncached)
        return max(0.0, computed - filled[length])

    largest = max(2, min(rules.longest_chunk, longest))
    chunks, size = {}, min(SMALLEST_CHUNK, largest)
    while size not in chunks:
        chunks[size] = added(size, size)
        if chunks[size] < target:
            size = min(2 * size, largest)
    # A large one, whose attention stands out from the noise, that leaves room for a past.
    size = max((each for each in chunks if 4 * each <= longest), default=min(chunks))
    pasts = [past for share in CONTEXTS if (past := int(share * longest) - size) >= size]
    extra = np.array([(added(past + size, size) - chunks[size]) / size for past in pasts])
    extra = np.minimum.accumulate(extra[::-1])[::-1].clip(0)  # Whatever disturbs a step slows it.
    slope = extra[-1] / pasts[-1] if pasts else 0.0
    contexts = np.array([0, *(past + size / 2 for past in pasts), longest + 1], float)
    by_context = np.array([0, *(extra + slope * size / 2), 0], float)
    by_context[-1] = by_context[-2] + slope * (contexts[-1] - contexts[-2])

    sizes, by_size = np.array([(0, 0), *chunks.items()]).T
    by_size -= sizes * np.interp(sizes / 2, contexts, by_context)
    by_size = np.minimum.accumulate(by_size[::-1])[::-1].clip(0)
    if sizes[-1] < rules.token_budget:  # Several requests together fill a step.
        by_size = np.append(by_size, by_size[-1] * rules.token_budget / sizes[-1])
        sizes = np.append(sizes, rules.token_budget)

    per_step = latency.tokens_per_step
    outside = [seconds - per_step * latency.alone(length) for length, seconds in filled.items()]
    per_token = max(0.0, np.polyfit(list(filled), outside, 1)[0]) if len(filled) > 1 else 0.0
    delay = float(np.median(outside - per_token * np.array(list(filled)))), float(per_token)
    return PrefillModel(
        rules, backend.info.num_ranks, sizes.copy(), by_size, contexts, by_context, delay
    )


def _first_tokens(
    backend: TrafficBackend, workload: Workload, length: int, uncached: int
) -> tuple[float, float]:
    """The median seconds with so many tokens computed, and with one. The two take turns."""
    schedule = []
    for index, prompt in enumerate(workload.made_up_prompts([length] * 2 * REPEATS, uncached)):
        prompt[0] = index  # So that none finds another in the prefix cache.
        follows = index - 1 if index else None
        schedule.append(Scheduled(prompt, 1, 0.0, follows, 0, 1 if index % 2 else uncached))
    replay = backend.play(schedule, 0.0, math.inf, 0.0)
    seconds = replay.timeline.time - replay.sent_at[replay.timeline.request]
    is_filled = replay.timeline.request % 2 == 1
    return float(np.median(seconds[~is_filled])), float(np.median(seconds[is_filled]))
