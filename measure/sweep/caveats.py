"""Caveats about the times of a sweep."""

from kvfill.measure.caveats import Kind


class TimingKind(Kind):
    SHORTENED = (
        "Context {asked} was measured at {context}, the longest that leaves room for "
        "{output_len} tokens of output."
    )
    FEW_STEPS = (
        "Under {least} steps a run were timed at {points}, as the cache or --max-model-len leaves "
        "no room for a longer output."
    )
    FEW_STEPS_FOR_PERCENTILE = (
        "p{percentile:g} needs {needed} timed steps, which is more than kvfill adds runs for, and "
        "{points} had fewer: raise --repeats."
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
