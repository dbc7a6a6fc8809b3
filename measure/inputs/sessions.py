"""Arithmetic on the labels that say which requests are turns of one session."""

import bisect
import heapq

import numpy as np

from kvfill.measure.inputs.columns import NO_LABEL
from kvfill.measure.inputs.trace_table import Floats, Ints

NO_TURN = -1


def chained(ids: Ints, parents: Ints) -> Ints:
    """Each row's first ancestor, where a row has an ID of its own and names its parent's."""
    above = np.arange(max(ids.max(), parents.max()) + 1)
    has_parent = (ids != NO_LABEL) & (parents != NO_LABEL)
    above[ids[has_parent]] = parents[has_parent]
    return np.where(ids == NO_LABEL, NO_LABEL, roots_of(above)[ids] if len(above) else ids)


def roots_of(above: Ints) -> Ints:
    """Where each index leads in the end. A root leads to itself."""
    for _ in range(len(above).bit_length()):  # Each round doubles the steps, so a cycle ends too.
        above = above[above]
    return above


def previous_turns(labels: Ints, order: Floats | None = None) -> Ints:
    """For each row, the one before it with its label, in the file's order or in this one."""
    turns = np.flatnonzero(labels != NO_LABEL)
    turns = turns[np.lexsort((turns if order is None else order[turns], labels[turns]))]
    follows = labels[turns[1:]] == labels[turns[:-1]]
    previous = np.full(len(labels), NO_TURN)
    previous[turns[1:][follows]] = turns[:-1][follows]
    return previous


def first_turns(labels: Ints) -> Ints:
    """For each row, the first with its label, or itself if it has none."""
    firsts, turns = np.arange(len(labels)), np.flatnonzero(labels != NO_LABEL)
    _, places, which = np.unique(labels[turns], return_index=True, return_inverse=True)
    firsts[turns] = turns[places][which]
    return firsts


def one_user_each(labels: Ints, starts: Floats, ends: Floats, lengths: Ints) -> Ints:
    """New labels, such that no two requests of one are in flight at once."""
    turns = np.flatnonzero((labels != NO_LABEL) & (ends >= starts))
    turns = turns[np.lexsort((ends[turns], lengths[turns], starts[turns], labels[turns]))]
    overlaps = (labels[turns[1:]] == labels[turns[:-1]]) & (starts[turns[1:]] < ends[turns[:-1]])
    turns = turns[np.isin(labels[turns], labels[turns[1:][overlaps]])]
    found, unused, session = labels.copy(), int(labels.max(initial=0)) + 1, NO_LABEL
    busy: list[tuple[float, int, int]] = []  # when each user is free again, its length and label
    free: list[tuple[int, int]] = []
    for row in turns:
        if labels[row] != session:
            session, busy, free = labels[row], [], [(0, labels[row])]
        while busy and busy[0][0] <= starts[row]:
            bisect.insort(free, heapq.heappop(busy)[1:])
        if free:  # It continues the longest context that it could have grown from.
            found[row] = free.pop(max(0, bisect.bisect(free, (lengths[row], unused)) - 1))[1]
        else:
            found[row], unused = unused, unused + 1
        heapq.heappush(busy, (ends[row], lengths[row], found[row]))
    return found
