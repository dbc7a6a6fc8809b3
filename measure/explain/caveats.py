"""Why `--explain` could not give a figure, or how to read one."""

from kvfill.measure.caveats import Kind


class ExplanationKind(Kind):
    NO_ACCESS_TO_EXPLAIN = (
        "Steps are not explained: --explain must run inside the engine's workers, and {why}."
    )
    NOT_EXPLAINED = "the step was timed, but could not be explained: {why}"
    ENDED_WHILE_EXPLAINING = "Every point was timed, but not all were explained: {why}."
    WEIGHT_BYTES_UNKNOWN = "the bytes of weights are not given, because {why}"
    KV_BYTES_UNKNOWN = "the bytes of KV are not given, because {why}"
    PARTS_UNKNOWN = "the step's parts are not given, because {why}"
    PEAK_UNKNOWN = "the device's limit is not given, because measuring it failed: {why}"
    PARTS_DIFFER_FROM_STEP = (
        "the parts add up to {parts:.3g} ms and the timed step took {step:.3g} ms. They come from "
        "another run, under the profiler, so go by their shares"
    )
    MUCH_UNRECOGNISED = (
        "{share:.0%} of the step is work whose name kvfill does not recognise, so any other part "
        "may be larger than it is shown"
    )
    ABOVE_THE_PEAK = (
        "the step moves its bytes faster than the device reads its memory, so some of them come "
        "from the processor's own caches"
    )
