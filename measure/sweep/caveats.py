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
    RESTED_GPU = (
        "the GPU rested between runs that were too short to bring it back to its power limit, so "
        "its clock may be higher than under steady load: raise --output-len"
    )
    NOISY = "Noisy at {points}: the 95% interval is not within {limit:g}%; {remedy}."
    UNEVEN_STEPS = (
        "Steps are uneven at {points}: at batch {batch}, the mean time for a token is {mean:.3g} "
        "ms, and TPOT, which is the median, {tpot:.3g} ms. Rates and the target go by the mean."
    )
    UNCERTAIN_ANSWER = (
        "The largest batch at context {context} is uncertain: noise leaves {low} to {high} open. "
        "{remedy} would narrow that."
    )
    SMALLER_BATCH_MISSES = (
        "At context {context}, batch {batch} meets the target, but the smaller batch {miss} does "
        "not. A server whose batch varies will pass through such sizes."
    )
    LIMIT_NOT_SHOWN = (
        "At context {context}, more than {batch} may fit: a larger batch could not be timed, "
        "because it never decoded together ({why})."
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
