"""Caveats about the difference between two results."""

from kvfill.measure.caveats import Kind


class DiffKind(Kind):
    NOT_JUDGED = "One repeat gives no interval, so these are not judged: {points}."
    ONE_START = (
        "The intervals cover the noise within one start of each engine, and not what differs "
        "between starts. Measure both with --starts 3 to cover that."
    )
    HIDDEN_SLOWDOWN = (
        "The noise could hide a slowdown of over {limit:g}% at {points}. Measure with more "
        "--repeats."
    )
    UNMATCHED_POINTS = "Only {side} has {count}: {points}."
    OTHER_TARGET = (
        "A was held to {one} and B to {other}, so their percentiles and largest batches are not "
        "judged."
    )
    OTHER_SAMPLING = (
        "A sampled with {one} and B with {other}. That changes a step's time, and how many drafts "
        "are accepted."
    )
    OTHER_FORMAT = (
        "One result is of format 1, whose steps include output processing, so it is slower."
    )
    INCOMPLETE = "{side} is not complete."
    EARLIER_RELEASE = "{warning}"  # from a file whose warnings have no kinds
