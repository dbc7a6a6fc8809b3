"""From what a profiler saw to a step's time in parts. Each instant is counted once."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvfill.measure.explain.kernels import BETWEEN_STAGES, part_of
from kvfill.measure.explain.result import Part

LEAST_BARE_STEPS = 5


class Span(NamedTuple):
    """A kernel on a GPU, or an operator on a CPU."""

    name: str
    start_ns: int
    end_ns: int
    thread: int = 0


def parts_ms(
    spans: Iterable[Span], starts_ns: Sequence[int], is_gpu: bool, is_stage: bool = False
) -> dict[str, float]:
    """The mean over the middle half, by length, of the steps between `starts_ns`.

    A GPU lags behind its host, but evenly, so each stretch holds one step's work all the same.
    """
    if is_stage:  # Of a pipeline, whose bubbles would look like communication.
        spans = (span for span in spans if not BETWEEN_STAGES.search(span.name))
    if is_gpu:  # Communication beside other work costs no time, and is often only a wait.
        steps = _split(spans, starts_ns, giving_way=Part.COMMUNICATION)
    else:  # An unknown operator, such as a compiled graph, may call known ones.
        steps = _split(_outside_known_operators(spans), starts_ns, giving_way=Part.OTHER)
    steps.sort(key=lambda step: sum(step.values()))
    middle = steps[len(steps) // 4 : len(steps) - len(steps) // 4]
    return {part.value: statistics.fmean(step[part] for step in middle) / 1e6 for part in Part}


def less_the_profilers_time(parts: dict[str, float], bare_ms: Sequence[float]) -> dict[str, float]:
    """`bare_ms` are steps of the same run without the profiler, whose own work looks idle."""
    if not parts or len(bare_ms) < LEAST_BARE_STEPS:
        return parts
    added = max(0.0, sum(parts.values()) - statistics.median(bare_ms))
    return parts | {Part.IDLE.value: max(0.0, parts[Part.IDLE] - added)}


def _outside_known_operators(spans: Iterable[Span]) -> Iterator[Span]:
    """A matrix product within attention is attention."""
    known_until: dict[int, int] = {}
    for span in sorted(spans, key=lambda span: (span.start_ns, -span.end_ns)):
        if span.start_ns >= known_until.get(span.thread, 0):
            if part_of(span.name) != Part.OTHER:
                known_until[span.thread] = span.end_ns
            yield span


def _split(
    spans: Iterable[Span], starts_ns: Sequence[int], giving_way: Part
) -> list[dict[Part, float]]:
    """Parts that run at once, as on several streams, share that time equally."""
    # A change of 0 is the start of a step.
    changes = [(start, 0, Part.IDLE) for start in starts_ns]
    for span in spans:
        part = part_of(span.name)
        changes += [(span.start_ns, 1, part), (span.end_ns, -1, part)]
    steps: list[dict[Part, float]] = []
    running: Counter[Part] = Counter()
    before = 0
    for time, change, part in sorted(changes):
        if steps:
            busy = [each for each, count in running.items() if count > 0]
            sharing = [each for each in busy if each != giving_way] or busy or [Part.IDLE]
            for each in sharing:
                steps[-1][each] += (time - before) / len(sharing)
        if not change:
            steps.append(dict.fromkeys(Part, 0.0))
        running[part] += change
        before = time
    return steps[:-1]
