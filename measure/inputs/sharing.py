"""Which requests of a trace begin alike, and prompts that do so too."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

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
    """By block IDs and by sessions, in the order of the trace's requests."""
    lengths = trace.requests["prompt_len"]
    sharing = Sharing(np.full(len(trace), NO_PARENT), np.zeros(len(trace), np.int64))
    most_ids = int(trace.requests["num_ids"].max(initial=0))
    weights = np.random.default_rng(0).integers(1 << 64, size=most_ids + 1, dtype=np.uint64)
    owners: dict[int, int] = {}  # for the hash of each run of IDs, the first request that had it
    latest_turns: dict[int, int] = {}
    for index, row in enumerate(trace.requests.tolist()):
        length, _, _, _, session, scope, first_id, num_ids, continues = row
        found = [(0, NO_PARENT)]
        if num_ids and trace.block_size:
            ids = np.append(np.uint64(scope), trace.block_ids[first_id : first_id + num_ids])
            runs = np.cumsum((ids + np.uint64(1)) * weights[: len(ids)])[1:].tolist()
            known = bisect.bisect_left(runs, True, key=lambda run: run not in owners)
            if known:
                parent = owners[runs[known - 1]]
                found.append((min(known * trace.block_size, length, lengths[parent]), parent))
            owners.update(dict.fromkeys(runs[known:], index))
        before = latest_turns.get(session)
        # A turn that is shorter than the one before has had its history cut or rewritten.
        if continues and before is not None and lengths[before] <= length:
            found.append((lengths[before], before))
        latest_turns[session] = index
        sharing.tokens[index], sharing.parents[index] = max(found)
    return sharing


class SharedPrompts:
    """It keeps each token once, and puts a prompt together when it is asked for."""

    def __init__(self, lengths: Sequence[int], sharing: Sharing, own_tokens: OwnTokens) -> None:
        self._parents, self._shared = sharing.parents.tolist(), sharing.tokens.tolist()
        self._own = own_tokens(lengths, (np.array(lengths) - sharing.tokens).tolist())

    def __getitem__(self, index: int) -> Tokens:
        pieces, stop = [self._own[index]], self._shared[index]
        while stop:
            index = self._parents[index]
            if self._shared[index] < stop:
                pieces.append(self._own[index][: stop - self._shared[index]])
                stop = self._shared[index]
        return np.concatenate(pieces[::-1])
