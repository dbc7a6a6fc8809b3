"""The cost of prefill: what a chunk adds to a step, by its tokens and their context.

Like the latency model it is a table. Matrix products go by all the tokens of a step, and attention
by each token's own context, which for windowed or sparse attention is no straight line.
"""

from typing import NamedTuple, Self

import numpy as np

from kvfill.measure.backend import PrefillRules
from kvfill.measure.inputs.trace_table import Floats, Ints

EVERY_TOKEN = 1 << 30  # as a request's `uncached`


class PrefillModel(NamedTuple):
    rules: PrefillRules
    ranks: int  # data-parallel ones, each with a budget and a prefix cache
    sizes: Floats  # from 0 to the budget
    by_size: Floats  # seconds
    contexts: Floats  # from 0 to the longest prompt
    by_context: Floats  # seconds for each token
    # The seconds before a first token that lie outside the steps: for a request, and for a token.
    delay: tuple[float, float] = (0.0, 0.0)

    def corrected(self, factor: float, seconds: float) -> Self:
        return self._replace(
            by_size=self.by_size * factor,
            by_context=self.by_context * factor,
            delay=(self.delay[0] + seconds, self.delay[1]),
        )

    def free(self) -> Self:
        """With no cost and no budget, so that nothing depends on the server but its ranks."""
        rules = self.rules._replace(token_budget=EVERY_TOKEN, longest_chunk=EVERY_TOKEN)
        return self.corrected(0, 0)._replace(rules=rules, delay=(0.0, 0.0))

    def delay_of(self, prompts: Ints) -> Floats:
        return self.delay[0] + self.delay[1] * prompts

    def seconds_alone(self, prompts: Ints, uncached: Ints, step: Floats) -> Floats:
        """Until the first token, on an idle replica whose step without a chunk takes `step`."""
        chunk, stages = self.rules.longest_chunk, self.rules.stages
        whole, rest = np.divmod(uncached, chunk)
        products = whole * np.interp(chunk, self.sizes, self.by_size)
        products += np.interp(rest, self.sizes, self.by_size)
        places = np.linspace(0, self.contexts[-1], 1024)
        each = np.interp((places[1:] + places[:-1]) / 2, self.contexts, self.by_context)
        until = np.append(0, np.cumsum(each * np.diff(places)))
        attention = np.interp(prompts, places, until) - np.interp(prompts - uncached, places, until)
        # In a pipeline, a chunk begins once the one before it has left the first stage.
        chunks = np.maximum(1, uncached / chunk)
        seconds = (products + attention) * (chunks + stages - 1) / (chunks * stages)
        return np.asarray(seconds + np.ceil(chunks / stages) * step + self.delay_of(prompts))
