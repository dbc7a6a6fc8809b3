"""All that has been measured of a replica, which is all that the simulation knows of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from kvfill.measure.inputs.trace_table import Floats, Ints
from kvfill.measure.sizing.latency import LatencyModel
from kvfill.measure.sizing.prefill import PrefillModel

# A cache whose size no server tells is taken to be so large, until it is seen to be full.
UNKNOWN_CACHE = 1e12
# A request that waits while so much of the cache is taken waits for that, and not for a slot.
FULL = 0.9


class CacheUse(NamedTuple):
    requests: int
    tokens: float  # with those of a shared prefix counted once
    share: float  # of the cache


class Limits(NamedTuple):
    slots: float = math.inf  # for requests that decode together
    most_open: float = math.inf  # It refuses a request beyond so many, waiting ones included.
    cache_tokens: float = UNKNOWN_CACHE
    # What a request takes beside its context, such as a recurrent state or a block's empty end.
    tokens_per_request: float = 0.0
    shares_prefixes: bool = False

    def cache_share(self, requests: float, tokens: float) -> float:
        return (tokens + requests * self.tokens_per_request) / self.cache_tokens

    def fitted(self, uses: Sequence[CacheUse]) -> Self:
        """By least squares, in which the fullest readings count the most."""
        uses = [use for use in uses if use.share and use.tokens]
        if not uses:
            return self
        requests, tokens, shares = np.array(uses).T
        terms = np.stack([tokens, requests], axis=1)
        (per_token, per_request), _, rank, _ = np.linalg.lstsq(terms, shares, rcond=None)
        if rank < 2 or per_request < 0:
            per_token, per_request = tokens @ shares / (tokens @ tokens), 0.0
        elif per_token < 1 / UNKNOWN_CACHE:
            per_token, per_request = 1 / UNKNOWN_CACHE, requests @ shares / (requests @ requests)
        return self._replace(cache_tokens=1 / per_token, tokens_per_request=per_request / per_token)


class ReplicaModel(NamedTuple):
    latency: LatencyModel
    limits: Limits = Limits()
    # The seconds to take in a request and fill its cache: for each, and for each of its tokens.
    admission: tuple[float, float] = (0.0, 0.0)
    prefill: PrefillModel | None = None  # None for a replica that is given its prompts' KV

    def seconds_to_admit(self, contexts: Floats) -> Floats:
        return self.admission[0] + self.admission[1] * contexts

    def first_token_alone(self, prompts: Ints, uncached: Ints) -> Floats:
        """The seconds on an idle replica."""
        assert self.prefill
        paces = self.latency.pace(np.ones(len(prompts), np.int64), prompts.astype(np.float64))
        return self.prefill.seconds_alone(prompts, uncached, paces * self.latency.tokens_per_step)
