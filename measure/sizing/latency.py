"""The latency model: the time for a token, by a replica's batch and its mean context.

It is a table and no formula, since real curves have cliffs. Steady batches fill it in, and each
trial corrects it at the loads that the trial had.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from kvfill.measure.backend import SEARCHED_BATCH
from kvfill.measure.inputs.trace_table import Floats, Ints

BATCHES = np.arange(SEARCHED_BATCH + 1)
# Trials correct the table in bands of contexts around these.
BANDS = 2.0 ** np.arange(0, 25)
BUCKET = 0.01  # Times whose logarithms differ by less are counted together.
STEPS_TO_CORRECT = 16


class Steps(NamedTuple):
    """What requests saw of a replica's steps: an entry for each of a sample of their tokens."""

    batch: Ints
    context: Floats  # the mean
    pace: Floats  # seconds for a token
    weight: Floats  # how many steps it stands for


class LatencyModel(NamedTuple):
    contexts: Floats
    paces: Floats  # the mean, for each batch and each of those
    # How steps scatter around that: rows of a distance in buckets, and a share of the tokens.
    noise: Floats
    tokens_per_step: float = 1.0  # that a request gains, with speculation

    @classmethod
    def constant(cls, pace: float) -> Self:
        return cls(BANDS[[0, -1]], np.full((len(BATCHES), 2), pace), np.array([[0.0, 1.0]]))

    @classmethod
    def of_curves(cls, curves: Mapping[float, Mapping[int, float]], scatter: Floats) -> Self:
        """From each context's paces by the batch, and the ratios of single steps to those."""
        measured = np.array(sorted(curves), float)
        columns: list[Floats] = []
        for context in measured:
            columns.append(_column(curves[context], columns[-1] if columns else None))
        table = np.maximum.accumulate(np.stack(columns, axis=1), axis=1)
        contexts = np.union1d(BANDS, measured)
        if len(measured) == 1:
            return cls(contexts, np.repeat(table, len(contexts), axis=1), _noise(scatter))
        upper = np.searchsorted(measured, contexts).clip(1, len(measured) - 1)
        share = (contexts - measured[upper - 1]) / (measured[upper] - measured[upper - 1])
        paces = table[:, upper - 1] * (1 - share) + table[:, upper] * share
        # Noise in two close contexts must not lead to a step that takes no time.
        paces = np.maximum(paces, np.minimum(table[:, :1], table[1, 0]))
        return cls(contexts, np.ascontiguousarray(paces), _noise(scatter))

    def pace(self, batch: Ints, context: Floats) -> Floats:
        batch = batch.clip(1, SEARCHED_BATCH)
        upper = np.searchsorted(self.contexts, context).clip(1, len(self.contexts) - 1)
        low, high = self.contexts[upper - 1], self.contexts[upper]
        share = (context - low) / (high - low)
        pace: Floats = self.paces[batch, upper - 1] * (1 - share) + self.paces[batch, upper] * share
        return pace

    def alone(self, context: float) -> float:
        return float(self.pace(np.ones(1, np.int64), np.array([context]))[0])

    def corrected(self, trials: Sequence[Steps]) -> Self:
        """Medians shape the table, and the median trial adds its hiccups, so no pause counts."""
        trials = [steps for steps in trials if len(steps.pace)]
        if not trials:
            return self
        every = Steps(*map(np.concatenate, zip(*trials, strict=True)))
        typical = self._replace(paces=self.paces * self._corrections(every))
        ratios = [steps.pace / typical.pace(steps.batch, steps.context) for steps in trials]
        usual = sorted(ratios, key=np.mean)[(len(ratios) - 1) // 2]
        return self._replace(paces=typical.paces * usual.mean(), noise=_noise(usual))

    def _corrections(self, steps: Steps) -> Floats:
        """Each entry of the table goes by the nearest loads that were seen."""
        errors = np.log(steps.pace / self.pace(steps.batch, steps.context))
        bands = np.rint(np.log2(steps.context))
        total, weights = np.zeros(self.paces.shape), np.zeros(self.paces.shape)
        for band in np.unique(bands):
            within = bands == band
            batches, medians = _medians(steps.batch[within], errors[within], steps.weight[within])
            beyond = np.log2(BATCHES.clip(1) / BATCHES.clip(1).clip(batches[0], batches[-1]))
            distance = beyond[:, None] ** 2 + (np.log2(self.contexts) - band) ** 2
            weight = min(STEPS_TO_CORRECT, steps.weight[within].sum()) / (distance + 0.1) ** 2
            total += weight * np.interp(BATCHES, batches, medians)[:, None]
            weights += weight
        corrections: Floats = np.exp(total / weights)
        return corrections


def _column(curve: Mapping[int, float], shorter: Floats | None) -> Floats:
    """`shorter` is the column of the next shorter context, which reaches larger batches."""
    batches = np.array(sorted(curve))
    # A larger batch is never quicker, and whatever disturbs a measurement slows it.
    paces = np.minimum.accumulate([curve[batch] for batch in batches[::-1]])[::-1]
    column: Floats = np.interp(BATCHES, batches, paces)
    last = batches[-1]
    if shorter is not None:
        column[last:] = (
            shorter[last:] + max(0, column[last] - shorter[last]) * BATCHES[last:] / last
        )
    elif last > 1:
        slope = np.median(np.diff(column[last // 2 : last + 1]))
        column[last:] += slope * (BATCHES[last:] - last)
    return column


def _medians(batches: Ints, errors: Floats, weights: Floats) -> tuple[list[int], list[float]]:
    """Over neighbouring batches with enough steps together: both ends of each such group."""
    order = np.argsort(batches, kind="stable")
    seen, firsts, counts = np.unique(batches[order], return_index=True, return_counts=True)
    ends: list[int] = []
    medians: list[float] = []
    first, steps, steps_at = 0, 0.0, np.bincount(batches, weights)
    for at, batch in enumerate(seen):
        steps += steps_at[batch]
        if steps >= STEPS_TO_CORRECT or at == len(seen) - 1:
            group = errors[order[firsts[first] : firsts[at] + counts[at]]]
            ends += [seen[first], batch]
            # A few steps at the highest load may all have been slow by chance.
            trust = min(1.0, steps / STEPS_TO_CORRECT) if medians else 1.0
            before = medians[-1] if medians else 0.0
            medians += [before + trust * (float(np.median(group)) - before)] * 2
            first, steps = at + 1, 0.0
    return ends, medians


def _noise(ratios: Floats) -> Floats:
    distances = np.rint(np.log(ratios / ratios.mean()) / BUCKET)
    buckets, counts = np.unique(distances, return_counts=True)
    return np.stack([buckets, counts / counts.sum()], axis=1)
