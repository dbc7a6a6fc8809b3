"""Caveats about a trace, and about the trials that size a pool for it."""

from kvfill.measure.caveats import Kind


class SizeKind(Kind):
    TOO_LONG = (
        "The answer leaves out {share:.2%} of the trace's {work}: in {requests}, the "
        "context passes the server's --max-model-len, {longest}."
    )
    SHORT_TRACE = (
        "The trace's requests arrive within {span:.3g} s, and one decodes for {life:.3g} s at the "
        "target, so it was sized as one burst. If such traffic goes on, give its --rate."
    )
    COARSE_TIMES = (
        "The trace's requests come in groups with equal times, {seconds:.2g} s apart, and are sent "
        "so. If its log only rounded the times, the real traffic is smoother and easier to hold."
    )
    UNSTEADY_TRIALS = (
        "The last trial of the answer took {ms:.3g} ms for {what} where {forecast:.3g} were "
        "forecast, so the answer is less sure. The server's pace is not steady, or it schedules "
        "in a way that the simulation lacks."
    )
    LUCKY_POOL = (
        "By the simulation, {more} replicas would not hold this trace although {replicas} do. "
        "Which requests meet on a replica is chance, and other traffic like this may need more."
    )
    STARTS_DISAGREE = (
        "The engine's starts needed {answers} replicas. The answer and its trials are those of "
        "the start that needed the most."
    )
    BEHIND_SCHEDULE = (
        "the client could not keep up: 1% of the requests went out over {late:.0f} ms late. Give "
        "kvfill processor cores of its own"
    )
    COSTLY_FILL = (
        "filling took {share:.0%} of the time, which a deployment would spend on receiving KV or "
        "not at all"
    )
    SHORT_WINDOW = (
        "only {steps} steps were timed, and p{percentile:g} needs {needed}: raise --window"
    )
    FEW_FIRST_TOKENS = (
        "The answer's trials timed {first_tokens}, and a {statistic} needs {needed}. So that rests "
        "on the simulation more than on them."
    )
    SLOW_PROMPTS = "Even on an idle replica, {which}."
    NO_PREFIXES = (
        "The trace shows no sessions and no shared prefixes, so every prompt was prefilled whole. "
        "If yours has a field for the session, name it with --session-field."
    )
    COLD_START = (
        "The hardest window lies at the trace's beginning, where the prefix caches are empty: it "
        "has {cold:.0%} of hits, and the later trace {warm:.0%}. A pool that has been running may "
        "need fewer replicas. To size that one, give --since a time some minutes into the trace."
    )
    HYBRID_CACHE = (
        "This model has windowed or recurrent layers. The warm cache has their state wherever a "
        "trial's prompt goes on from a prefix. A real server keeps it in fewer places and evicts "
        "it sooner, so it may hit less and need more replicas."
    )
    OTHER_HIT_RATE = (
        "the server's prefix cache had {measured:.0%} of the prompt tokens, where {forecast:.0%} "
        "were forecast"
    )
