"""The requests of a plan, with their prompts."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvfill.measure.backend import Scheduled
from kvfill.measure.inputs.arrivals import awaited_turns
from kvfill.measure.inputs.sessions import NO_TURN
from kvfill.measure.inputs.sharing import SharedPrompts, Tokens, sharing_among
from kvfill.measure.inputs.trace_table import Ints
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.sizing.plan import Plan
from kvfill.measure.sizing.warm_cache import NO_REQUEST

# Stitched texts begin alike, so this many of a prompt's own first tokens are random.
DISTINCT_TOKENS = 4
# The fills of a warm cache go out so many at a time, which keeps their order well enough.
FILLS_AT_ONCE = 4


class Schedule:
    """It yields one request at a time, since a prompt's tokens are needed only until encoded."""

    def __init__(self, plan: Plan, workload: Workload) -> None:
        self._plan, self._workload, self._seed = plan, workload, int(plan.digest, 16)
        self._generator = np.random.default_rng((workload.info.seed % (1 << 64), self._seed))
        lengths = plan.arrivals["prompt_len"]
        sharing = sharing_among(plan.arrivals, lengths - plan.generated, plan.prefixes)
        self._prompts = SharedPrompts(lengths.tolist(), sharing, self._own_tokens)
        if plan.warm and workload.stitches:
            for index, shared in enumerate(sharing.tokens.tolist()):
                own = self._prompts.own[index]
                rest = workload.rest_of_passage(self._prompts[index][:shared])
                count = min(len(rest), len(own))
                own[DISTINCT_TOKENS:count] = rest[DISTINCT_TOKENS:count]

    def requests(self, routes: Ints) -> Iterator[Scheduled]:
        arrivals, warm = self._plan.arrivals, self._plan.warm
        rows = arrivals[["time", "delay", "output_len"]].tolist()
        uncached = np.broadcast_to(warm.uncached if warm else np.array(None), len(rows))
        columns = rows, awaited_turns(arrivals).tolist(), routes.tolist(), uncached.tolist()
        for index, (row, awaited, route, tail) in enumerate(zip(*columns, strict=True)):
            time, delay, output_len = row
            at, after = (time, None) if awaited == NO_TURN else (delay, awaited)
            yield Scheduled(self._prompts[index].tolist(), output_len, at, after, route, tail)

    def warm_cache(self, block_size: int, cache_tokens: float) -> Iterator[Scheduled]:
        """Each is filled up to the end of a block, and has one token more to compute."""
        info, index = self._workload.info, 0
        most = min(info.max_model_len - 2, cache_tokens / info.num_ranks / FILLS_AT_ONCE)
        most = max(1, int(most) // block_size) * block_size
        for rank, like, tokens in self._plan.fills:
            tokens -= tokens % block_size
            for start in range(0, tokens, most if like == NO_REQUEST else max(1, tokens)):
                if like == NO_REQUEST:
                    prompt = self._random(DISTINCT_TOKENS).tolist()
                    prompt = (prompt + [1] * most)[: min(most, tokens - start)]
                else:
                    prompt = self._prompts[like][: min(tokens, info.max_model_len - 2)].tolist()
                after = index - FILLS_AT_ONCE if index >= FILLS_AT_ONCE else None
                yield Scheduled([*prompt, 1], 1, 0.0, after, rank, 1)
                index += 1

    def _random(self, count: int) -> Tokens:
        return self._generator.integers(self._workload.info.vocab_size, size=count, dtype=np.int32)

    def _own_tokens(self, lengths: Sequence[int], counts: Sequence[int]) -> list[Tokens]:
        own, at_once = list(map(self._random, counts)), self._plan.at_once
        # Requests that decode together end in different passages, as those of a batch do.
        for first in range(0, len(own), at_once) if self._workload.stitches else ():
            texts = self._workload.passages(lengths[first : first + at_once], (self._seed, first))
            for text, tokens in zip(texts, own[first : first + at_once], strict=True):
                tokens[DISTINCT_TOKENS:] = text[len(text) - len(tokens) + DISTINCT_TOKENS :]
        return own
