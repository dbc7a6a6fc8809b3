"""What a reader must know before trusting a result's numbers. These become its `warnings`."""

import math
from collections.abc import Iterator, Mapping, Sequence

from kvfill.measure.results.models import BenchResult, MaxBatch, Outcome, Point, Provenance
from kvfill.measure.stats.search import Trial
from kvfill.text import counted

# A point whose 95% interval reaches further than this is noisy, unless a precision was given.
NOISY_PERCENT = 10
# A run with fewer timed steps has had no warm-up to speak of.
MIN_STEPS = 3
# How far the measured acceptance length may be from a forced one.
FORCED_TOLERANCE = 0.1
# A percentile needs this many steps on its far side.
STEPS_BEYOND = 2
ON_PASSAGES = ("stitched", "exact+stitched")


def steps_for(percentile: float) -> int:
    return math.ceil(round(STEPS_BEYOND * 100 / min(percentile, 100 - percentile), 6))


def of_doubts(doubts: Sequence[tuple[Point, Mapping[str, str]]]) -> Iterator[str]:
    """One warning for each topic, in the words of the last point that has it."""
    for topic in dict.fromkeys(topic for _, found in doubts for topic in found):
        *others, (point, found) = [each for each in doubts if topic in each[1]]
        also = f" Likewise at {_named([other for other, _ in others])}." if others else ""
        yield f"At {_named([point])}, {found[topic]}.{also}"


def of_sweep(result: BenchResult) -> Iterator[str]:
    provenance, points = result.provenance, result.points
    shortened = {point.requested_context: point.mix or point.context for point in points}
    for asked, context in shortened.items():
        if asked:
            yield (
                f"Context {asked} was measured at {context}, the longest that leaves room for "
                f"{provenance.output_len} tokens of output."
            )
    for point in points:
        yield from _of_interruptions(point)
    if few := [p for p in points if p.timed_steps < MIN_STEPS * len(p.repeat_tpot_ms)]:
        yield f"Under {MIN_STEPS} steps a run were timed at {_named(few)}: raise --output-len."
    if percentile := provenance.percentile:
        needed = steps_for(percentile)
        if few := [point for point in points if point.timed_steps < needed]:
            yield (
                f"p{percentile:g} needs {needed} timed steps, and {_named(few)} had fewer: "
                "raise --output-len."
            )
    if noisy := [point for point in points if point.noisy]:
        limit = provenance.precision or NOISY_PERCENT
        advice = "raise --output-len" if provenance.precision else "--precision repeats until it is"
        yield f"Noisy at {_named(noisy)}: the 95% interval is not within {limit:g}%; {advice}."
    yield from _of_acceptance(points, provenance)
    yield from _of_forcing(provenance)
    if provenance.max_tpot_ms:
        for found in result.max_batch:
            yield from _of_search(found, points, provenance.max_tpot_ms)


def of_comparison(
    real: Outcome, filled: Mapping[str, Outcome], provenance: Provenance
) -> Iterator[str]:
    if provenance.has_experts and real.distinct_experts is None:
        yield "Experts were not counted: CUDA graphs hide them. Run again with --enforce-eager."
    if real.non_finite_logits is None:
        yield "Logits were not checked: this engine computes them out of the probe's sight."
    for name, outcome in filled.items():
        if outcome.prefilled_tokens:
            yield f"{name}: {outcome.prefilled_tokens} tokens were really prefilled."
        if outcome.own_prompts:
            yield (
                f"{name}: it ran on its own passages, at your prompts' lengths, so part of any "
                "difference is one between texts. Without --prompts, every run has the same text."
            )
        if "tiled" in (outcome.fidelity or ""):
            yield f"{name}: some prompts are not in the recording, so their KV was tiled."
        if outcome.fidelity == "exact" and not outcome.own_prompts:
            yield from of_exactness(name, outcome.agrees_with_prefill)
    if any(outcome.preemptions for outcome in (real, *filled.values())):
        yield "Preemptions cut the timing short: lower --count."
    yield from _of_forcing(provenance)


def of_exactness(name: str, agrees: bool | None) -> Iterator[str]:
    if agrees is None:
        yield (
            f"{name} was not checked against a real prefill: that needs room for two more tokens, "
            "and finite logprobs."
        )
    elif not agrees:
        yield (
            f"{name} IS NOT EXACT: after a replay, the next token's logprobs differ from a real "
            "prefill's by more than this engine's own rounding."
        )


def _of_interruptions(point: Point) -> Iterator[str]:
    events = []
    if point.prefilled_tokens:
        events.append(f"{point.prefilled_tokens} tokens were really prefilled")
    if point.preemptions:
        events.append(f"{counted(point.preemptions, 'preemption')} cut the timing short")
    if events:
        yield f"Context {point.mix or point.context}, batch {point.batch}: {' and '.join(events)}."


def _of_acceptance(points: Sequence[Point], provenance: Provenance) -> Iterator[str]:
    lengths = [(point, point.acceptance_length) for point in points if point.acceptance_length]
    if forced := provenance.forced_acceptance_length:
        if off := [p for p, length in lengths if abs(length / forced - 1) > FORCED_TOLERANCE]:
            yield (
                f"The acceptance length is not the forced {forced:.3g} at {_named(off)}: only "
                "steps that have drafts are forced, and a short run is a small sample."
            )
        return
    if any(point.fidelity in ON_PASSAGES for point, _ in lengths):
        yield (
            "Drafts were accepted as they are on the recorded passages. Your traffic's acceptance "
            "can differ: record passages of it, or force it with synthetic_acceptance_length."
        )
    # A real prefill is no better here, since a sweep's own prompts are random tokens.
    if unreal := [p for p, _ in lengths if p.fidelity not in ("exact", *ON_PASSAGES)]:
        yield (
            f"TPOT and tokens/s are not those of real traffic at {_named(unreal)}: drafts were "
            "accepted or rejected on a context that is not real text. Use --strategy real, "
            "or force your traffic's acceptance length with vLLM's synthetic_acceptance_length."
        )


def _of_forcing(provenance: Provenance) -> Iterator[str]:
    if forced := provenance.forced_acceptance_length:
        yield f"vLLM forces an acceptance length of {forced:.3g}, whatever the cache holds."
    if routing := provenance.forced_routing:
        yield f"vLLM forces the routing to experts ({routing}), whatever the cache holds."
    elif provenance.dummy_weights and provenance.has_experts:
        yield (
            "With dummy weights the routing to experts is meaningless, and so is the time spent in "
            "them. VLLM_MOE_ROUTING_SIMULATION_STRATEGY=uniform_random spreads it evenly."
        )


def _of_search(found: MaxBatch, points: Sequence[Point], target: float) -> Iterator[str]:
    def is_doubtful(point: Point) -> bool:
        if point.batch > found.batch:
            return Trial.of(point).low_ms <= target and not point.preemptions
        return Trial.of(point).high_ms > target

    ours = [point for point in points if (point.context, point.mix) == (found.context, found.mix)]
    if doubtful := [point for point in ours if is_doubtful(point)]:
        batches = " or ".join(str(point.batch) for point in doubtful)
        remedy = "A longer --output-len" if doubtful[0].percentile_ms else "A small --precision"
        yield (
            f"The largest batch at context {found.mix or found.context} is uncertain: batch "
            f"{batches} may lie on the other side of {target:g} ms. {remedy} narrows that."
        )


def _named(points: Sequence[Point]) -> str:
    if len(points) > 2:
        return f"{len(points)} points"
    return " and ".join(f"context {p.mix or p.context}, batch {p.batch}" for p in points)
