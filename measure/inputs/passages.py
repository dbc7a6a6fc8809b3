"""Prompts whose text is what a stitched fill puts in the cache for them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvfill.core.recording.replay.endings import LEAST_SHARED_TOKENS
from kvfill.core.recording.replay.stitching import CHOSEN_TOKENS, Ints, Stitching
from kvfill.core.recording.replay.texts import Texts
from kvfill.measure.inputs.caveats import InputKind

SEARCHED_PASSAGES = 256
Continuing: TypeAlias = Callable[[NDArray[np.int32]], Ints]


def stitched_prompts(
    texts: Texts, lengths: Sequence[int], seed: Sequence[int]
) -> Iterator[list[int]]:
    """A batch. No passage ends two prompts until each has ended one, and then at another place."""
    stitching, tokens_of = texts.stitching, texts.tokens
    assert stitching is not None
    stream = _stream_tokens(stitching, tokens_of)
    generator = np.random.default_rng(seed)
    passages = generator.permutation(len(stitching.lengths))
    first_ends = generator.integers(1 << 31, size=len(passages))
    turns = -(-len(lengths) // len(passages))
    repeats = False
    for request, length in enumerate(lengths):
        turn, place = divmod(request, len(passages))
        passage, tokens = int(passages[place]), tokens_of(int(passages[place]))
        ends = _ends(stitching, passage, length - 1)
        end = ends[(first_ends[place] + turn * max(1, len(ends) // turns)) % len(ends)]
        repeats |= turn >= len(ends)
        # Once a passage has no end left, another next token sends the output another way.
        last_token = int(tokens[end] if turn < len(ends) else generator.choice(tokens))
        context = stitching.stitches(
            np.array([stitching.key(length - 1, passage, end, last_token)])
        )
        last_start = min(int(context.last_start[0]), length - 1)
        earlier = stream[stitching.stream_tokens_at(context, np.arange(last_start))]
        last_passage = tokens[end - (length - 1 - last_start) : end]
        yield [*earlier.tolist(), *last_passage.tolist(), last_token]
    if repeats:
        InputKind.FEW_PASSAGES.warn()


def continuing(texts: Texts) -> Continuing:
    """Finds the rest of the passage that a prompt ends in. It is empty if none has."""
    count = min(len(texts.lengths), SEARCHED_PASSAGES)
    passages = [texts.tokens(index)[:CHOSEN_TOKENS] for index in range(count)]
    places = {
        tuple(tokens[end - LEAST_SHARED_TOKENS : end]): passage[end:]
        for passage in passages
        for tokens in [passage.tolist()]
        for end in range(LEAST_SHARED_TOKENS, len(tokens))
    }
    nothing = passages[0][:0]
    return lambda prompt: places.get(tuple(prompt[-LEAST_SHARED_TOKENS:].tolist()), nothing)


def _ends(stitching: Stitching, passage: int, context: int) -> range:
    """Where a passage can end so that the context holds all of it, if there is such a place."""
    earliest, latest = int(stitching.earliest_ends[passage]), int(stitching.latest_ends[passage])
    shortest = int(stitching.sinks[passage]) + LEAST_SHARED_TOKENS
    longest = context - int(stitching.sinks[0] - stitching.sinks[passage])
    if earliest < latest and shortest <= longest < latest:
        earliest, latest = longest // 2 + 1, longest
    return range(min(max(earliest, shortest), latest), latest + 1)


def _stream_tokens(stitching: Stitching, tokens_of: Callable[[int], Ints]) -> Ints:
    passages, positions = stitching.stream_origins()
    # The stream has only the recording's first passages.
    texts = [tokens_of(passage) for passage in range(passages.max() + 1)]
    starts = np.cumsum([0, *map(len, texts)])
    tokens: Ints = np.concatenate(texts)[starts[passages] + positions]
    return tokens
