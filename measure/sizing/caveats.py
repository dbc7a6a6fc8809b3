"""Caveats about a trace, and about the trials that size a pool for it."""

from kvfill.measure.caveats import Kind


class SizeKind(Kind):
    TOO_LONG = (
        "The trials leave out {share:.2%} of the trace's output tokens: in {requests}, the context "
        "passes the server's --max-model-len, {longest}."
    )
    SHORT_TRACE = (
        "The trace's requests arrive within {span:.3g} s, and one decodes for {life:.3g} s at the "
        "target. If such traffic went on, it would need more replicas: --rate keeps it up."
    )
    COARSE_TIMES = (
        "The trace's requests come in groups with equal times, {seconds:.2g} s apart, and are sent "
        "so. If its log only rounded the times, the real traffic is smoother and easier to hold."
    )
    HIGHER_PEAK = (
        "At {at:.0f} s, outside the window, the trace has a short peak of {times:.2g} times the "
        "window's highest load. A shorter --window would size for that."
    )
    CLOSE_CALL = (
        "With {replicas} the time for a token was {ms:.3g} ms, which is so near the target of "
        "{target:g} ms that another run could give another answer. --starts 3 would show that."
    )
    TRIALS_DISAGREE = (
        "With {replicas} or fewer, one trial passed and another failed. The answer takes the "
        "failure as true, so it may be too high."
    )
    UNSTEADY_TRIALS = (
        "The same share took {quickest:.3g} ms for a token in one trial, and {slowest:.3g} ms in "
        "another. The server's pace is not steady, so another run could give another answer."
    )
    STARTS_DISAGREE = (
        "The engine's starts needed {answers} replicas. The answer and its trials are those of "
        "the start that needed the most."
    )
    BEHIND_SCHEDULE = (
        "the client could not keep the schedule: 1% of the requests went out over {late:.0f} ms "
        "late, and one {latest:.0f} ms. The server met smoother traffic than the trace has"
    )
    MISJUDGED_START = (
        "the warm start had about {off:.0%} too {side} tokens in flight for the pace that the "
        "server then showed, which may have decided the outcome"
    )
    COSTLY_FILL = (
        "filling took {share:.0%} of the time, which a deployment would spend on receiving KV or "
        "not at all"
    )
    SHORT_WINDOW = (
        "only {steps} steps were timed, and p{percentile:g} needs {needed}: raise --window"
    )
