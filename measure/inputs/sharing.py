"""Which requests of a trace begin alike, and prompts that do so too."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.measure.inputs.arrivals import Arrivals, arrivals_of
from kvfill.measure.inputs.prefixes import PREFIX, Prefixes, prefixes_held
from kvfill.measure.inputs.sessions import NO_TURN, previous_turns
from kvfill.measure.inputs.trace_table import Ints, Trace

Tokens: TypeAlias = NDArray[np.int32]
# From each prompt's length, and how many of its last tokens are its own, to those tokens.
OwnTokens: TypeAlias = Callable[[Sequence[int], Sequence[int]], Sequence[Tokens]]
NO_PARENT = -1


class Sharing(NamedTuple):
    """Each request begins with so many tokens of an earlier one, its parent."""

    parents: Ints
    tokens: Ints


def sharing_of(trace: Trace) -> Sharing:
    """In the order of the trace's requests."""
    arrivals, prefixes = arrivals_of(trace)
    return sharing_among(arrivals, arrivals["prompt_len"], prefixes)


def sharing_among(arrivals: Arrivals, lengths: Ints, prefixes: Prefixes) -> Sharing:
    """By block IDs and by sessions. `lengths` are those of the trace's own prompts."""
    arrivals = arrivals.copy()
    arrivals["prompt_len"] = lengths
    prefixes = with_turns(arrivals, prefixes)
    sharing = Sharing(np.full(len(arrivals), NO_PARENT), np.zeros(len(arrivals), np.int64))
    owners: dict[tuple[int, int], int] = {}  # for each prefix, the first request that had it
    for index, (prefix, copy) in enumerate(arrivals[["prefix", "copy"]].tolist()):
        for key, tokens in prefixes_held(prefixes, prefix, copy):
            if owners.setdefault(key, index) != index:
                sharing.tokens[index], sharing.parents[index] = tokens, owners[key]
                break
    return sharing


def with_turns(arrivals: Arrivals, prefixes: Prefixes) -> Prefixes:
    """The tree, with each prompt that a next turn begins with. It changes `arrivals`.

    The tree then says it all, also of a replica that gets only some turns of a session.
    """
    before = previous_turns(arrivals["session"])
    lengths, own = arrivals["prompt_len"], arrivals["prefix"]
    # A turn that is shorter than the one before has had its history cut or rewritten.
    grows = arrivals["continues"] & (before != NO_TURN) & (lengths[before] <= lengths)
    arrivals["continues"] = False
    known = np.append(prefixes["tokens"], 0)[own]
    later = np.flatnonzero(grows & (lengths[before] > known))
    earlier, nodes = before[later], len(prefixes) + np.arange(len(later))
    own[later] = nodes
    turns = np.zeros(len(later), PREFIX)
    turns["parent"], turns["tokens"], turns["is_shared"] = own[earlier], lengths[earlier], True
    own[earlier] = nodes
    return np.concatenate([prefixes, turns])


class SharedPrompts:
    """It keeps each token once, and puts a prompt together when it is asked for."""

    def __init__(self, lengths: Sequence[int], sharing: Sharing, own_tokens: OwnTokens) -> None:
        self._parents, self._shared = sharing.parents.tolist(), sharing.tokens.tolist()
        self.own = own_tokens(lengths, (np.array(lengths) - sharing.tokens).tolist())

    def __getitem__(self, index: int) -> Tokens:
        pieces, stop = [self.own[index]], self._shared[index]
        while stop:
            index = self._parents[index]
            if self._shared[index] < stop:
                pieces.append(self.own[index][: stop - self._shared[index]])
                stop = self._shared[index]
        return np.concatenate(pieces[::-1])
