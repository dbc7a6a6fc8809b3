"""Caveats about the times of a sweep or a comparison."""

from kvfill.measure.caveats import Kind


class TimingKind(Kind):
    SHORTENED = (
        "Context {asked} was measured at {context}, the longest that leaves room for "
        "{output_len} tokens of output."
    )
    PREEMPTED = "{name}: {preemptions} cut the timing short."
    FEW_STEPS = "Under {least} steps a run were timed at {points}: raise --output-len."
    FEW_STEPS_FOR_PERCENTILE = (
        "p{percentile:g} needs {needed} timed steps, and {points} had fewer: raise --output-len."
    )
    NOISY = "Noisy at {points}: the 95% interval is not within {limit:g}%; {remedy}."
    UNCERTAIN_ANSWER = (
        "The largest batch at context {context} is uncertain: batch {batches} may lie on the "
        "other side of {target:g} ms. {remedy} narrows that."
    )
    NOT_AS_FORCED = (
        "The acceptance length is not the forced {length:.3g} at {points}: only steps that have "
        "drafts are forced, and a short run is a small sample."
    )
    ACCEPTANCE_OF_PASSAGES = (
        "Drafts were accepted as they are on the recorded passages. Your traffic's acceptance "
        "can differ: record passages of it, or force it with synthetic_acceptance_length."
    )
    UNREAL_ACCEPTANCE = (
        "TPOT and tokens/s are not those of real traffic at {points}: drafts were accepted or "
        "rejected on a context that is not real text. Use --strategy real, or force your "
        "traffic's acceptance length with vLLM's synthetic_acceptance_length."
    )
