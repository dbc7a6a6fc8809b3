"""The context lengths of a batch: all alike, from a range, or as some traffic has them.

A batch of n cuts a distribution into n equally likely slices, and takes a request from each. So
every batch of a mix has the mix's mean, and no batch is heavy or light by luck.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvfill.measure.caveats import Caveat
from kvfill.measure.inputs.caveats import InputKind

# How far a batch of real prompts may be from their mean length.
MEAN_TOLERANCE = 0.05


class Mix(ABC):
    context: int  # the mean
    longest: int
    label: str | None = None
    caveats: Sequence[Caveat] = ()

    @abstractmethod
    def lengths(self, batch: int) -> list[int]: ...

    def prompts(self, batch: int) -> Iterator[list[int]] | None:
        """Prompts of `lengths(batch)`, if the mix has its own."""
        return None

    def caveats_at(self, batch: int) -> list[Caveat]:
        """Where this batch fails to stand for the mix."""
        return []


class OneLength(Mix):
    def __init__(self, context: int) -> None:
        self.context = self.longest = context

    def lengths(self, batch: int) -> list[int]:
        return [self.context] * batch


class Range(Mix):
    """Uniform from `shortest` to `longest`."""

    def __init__(self, shortest: int, longest: int, seed: int) -> None:
        self._shortest, self.longest, self._seed = shortest, longest, seed % (1 << 64)
        self.context = round((shortest + longest) / 2)
        self.label = f"{shortest}..{longest}"

    def lengths(self, batch: int) -> list[int]:
        draws = np.random.default_rng((self._seed, batch)).random(batch // 2)
        # The upper half mirrors the lower, which keeps the mean.
        within_slices = np.concatenate([draws, [0.5] * (batch % 2), 1 - draws[::-1]])
        shares = (np.arange(batch) + within_slices) / batch
        return _whole(self._shortest + shares * (self.longest - self._shortest))


@dataclass(frozen=True)
class Distribution:
    lengths: NDArray[np.int64]  # in ascending order
    weights: NDArray[np.int64]  # above 0

    @property
    def mean(self) -> float:
        return float(np.average(self.lengths, weights=self.weights))

    def slices(self, count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Where each slice begins and ends, as places in `lengths`, and each slice's mean."""
        shares = np.concatenate([[0], np.cumsum(self.weights)]) / self.weights.sum()
        integral = np.concatenate([[0], np.cumsum(self.lengths * np.diff(shares))])
        edges = np.linspace(0, 1, count + 1)
        places = np.interp(edges, shares, np.arange(len(shares)))
        return places, np.diff(np.interp(edges, shares, integral)) * count


def decode_steps(prompt_lens: ArrayLike, output_lens: ArrayLike, longest: int) -> Distribution:
    """Each decode step of these requests, by the context that it had, up to `longest`.

    That is what a running server holds at any moment: a request stays for as many steps as its
    output has tokens, and its context grows by one in each.
    """
    starts = np.asarray(prompt_lens, np.int64)
    stops = np.minimum(starts + np.asarray(output_lens, np.int64), longest + 1)
    size = int(stops.max()) + 1
    steps = np.cumsum(np.bincount(starts, minlength=size) - np.bincount(stops, minlength=size))
    lengths = np.flatnonzero(steps)
    return Distribution(lengths, steps[lengths])


class TrafficMix(Mix):
    """Each request has its slice's mean length."""

    def __init__(self, label: str, contexts: Distribution, caveats: Sequence[Caveat] = ()) -> None:
        self.label, self._contexts, self.caveats = label, contexts, caveats
        self.context, self.longest = round(contexts.mean), int(contexts.lengths[-1])

    def lengths(self, batch: int) -> list[int]:
        return _whole(self._contexts.slices(batch)[1])


class RealPrompts(TrafficMix):
    """Each request is the prompt of its slice that best keeps the batch's mean."""

    def __init__(
        self,
        label: str,
        prompts: Sequence[Sequence[int]],
        weights: Sequence[int],
        caveats: Sequence[Caveat] = (),
    ) -> None:
        lengths = np.array([len(prompt) for prompt in prompts])
        order = np.argsort(lengths, kind="stable")
        super().__init__(label, Distribution(lengths[order], np.array(weights)[order]), caveats)
        self._prompts = [prompts[index] for index in order]

    def lengths(self, batch: int) -> list[int]:
        return [len(self._prompts[index]) for index in self._choose(batch)]

    def prompts(self, batch: int) -> Iterator[list[int]]:
        return (list(self._prompts[index]) for index in self._choose(batch))

    def caveats_at(self, batch: int) -> list[Caveat]:
        caveats, mean = [], float(np.mean(self.lengths(batch)))
        if abs(mean / self.context - 1) > MEAN_TOLERANCE:
            caveats.append(InputKind.OTHER_MEAN_LENGTH(sent=mean, mean=self.context))
        if (distinct := len(set(self._choose(batch)))) < batch:
            caveats.append(InputKind.PROMPTS_REPEAT(distinct=distinct, batch=batch))
        return caveats

    def _choose(self, batch: int) -> list[int]:
        places, means = self._contexts.slices(batch)
        places = places.round(6)
        chosen: list[int] = []
        owed = 0.0
        # The longest first, since they lie furthest apart: the shorter ones make up for them.
        for index in reversed(range(batch)):
            first = min(int(places[index]), len(self._prompts) - 1)
            stop = max(int(np.ceil(places[index + 1])), first + 1)
            if chosen and chosen[-1] == stop - 1 > first:
                stop -= 1  # It straddles two slices, and is in the batch already.
            owed += means[index]
            chosen.append(first + int(np.abs(self._contexts.lengths[first:stop] - owed).argmin()))
            owed -= self._contexts.lengths[chosen[-1]]
        return chosen[::-1]


class FittedPrompts(TrafficMix):
    """The user's prompts over a stitched past, each at its slice's mean length.

    Only a prompt's end is computed, so its start can be cut, or padded to the length that it would
    have grown to in a running server.
    """

    def __init__(
        self, label: str, contexts: Distribution, real: RealPrompts, caveats: Sequence[Caveat] = ()
    ) -> None:
        super().__init__(label, contexts, caveats)
        self._real = real

    def prompts(self, batch: int) -> Iterator[list[int]]:
        generator = np.random.default_rng(batch)
        for prompt, length in zip(self._real.prompts(batch), self.lengths(batch), strict=True):
            # Its own tokens in no order, in which n-gram drafting finds little to copy.
            padding = generator.choice(prompt, max(0, length - len(prompt))).tolist()
            yield padding + prompt[-length:]

    def caveats_at(self, batch: int) -> list[Caveat]:
        return [
            each
            for each in self._real.caveats_at(batch)
            if each.kind == InputKind.PROMPTS_REPEAT.kind
        ]


def _whole(lengths: NDArray[np.float64]) -> list[int]:
    return list(np.rint(lengths).astype(np.int64).tolist())
