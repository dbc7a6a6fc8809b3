"""What one trial sends: a share's window, and the requests that are in flight when it opens."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvfill.measure.backend import Scheduled
from kvfill.measure.inputs.sharing import NO_PARENT, SharedPrompts, Tokens, sharing_of
from kvfill.measure.inputs.trace_table import Floats, Ints, Trace
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.sizing.load import Load
from kvfill.measure.sizing.pace import Replica, Simulation
from kvfill.measure.sizing.shares import route
from kvfill.measure.sizing.traffic import Window

# At its own pace, a replica may be busiest earlier. The window moves for this much more load.
BUSIER = 1.1
SLOTS_PERCENTILE = 85
# A warm start gets twice the time that admission is expected to take, and this much more.
LEAD_SECONDS, LEAD_STEPS = 0.25, 4
# Stitched texts begin alike, so this many of a prompt's own first tokens are random.
DISTINCT_TOKENS = 4


class Forecast:
    """How a share would go, at the pace that the replica has shown."""

    def __init__(self, share: Window, replica: Replica, slowest: float) -> None:
        self.share, self.slowest = share, slowest
        self.simulation = Simulation(share.trace, replica, slowest)
        load, seconds = Load(share.trace, self.simulation.ends), share.seconds
        earlier = load.busiest(seconds, share.whole_from, share.start)
        is_busier = load.mean(earlier, seconds) > BUSIER * load.mean(share.start, seconds)
        self.start = earlier if is_busier else share.start
        self.requests, self.tokens, self.seconds = self.simulation.within(
            self.start, self.start + seconds
        )
        self.paces = replica.pace(self.requests, self.tokens)

    def held(self, percentile: float | None) -> float:
        """The seconds for a token that the target is held against."""
        if not len(self.paces):
            return 0.0
        tokens = self.requests * self.seconds / self.paces
        tail = _percentile(self.paces, tokens, percentile or 0)
        return max(float(np.average(self.paces, weights=tokens)), tail)

    def needed_slots(self) -> float:
        """Beyond so many, requests are in flight only briefly, and may as well wait."""
        if not len(self.requests):
            return 0.0
        return _percentile(self.requests, self.requests * self.seconds, SLOTS_PERCENTILE)

    def distinct_share(self) -> float:
        """Of the tokens in flight when they are most, those that a prefix cache holds apart."""
        simulation, stop = self.simulation, self.start + self.share.seconds
        rows = np.flatnonzero((simulation.times[1:] > self.start) & (simulation.times[:-1] < stop))
        if not (len(rows) and (tokens := simulation.tokens[rows].max())):
            return 1.0
        row = rows[simulation.tokens[rows].argmax()]
        in_flight = self.in_flight_at(simulation.times[row : row + 2].mean())
        return float(1 - sharing_of(self.share.trace.take(in_flight)).tokens.sum() / tokens)

    def in_flight_at(self, time: float) -> Ints:
        requests = self.share.trace.requests
        return np.flatnonzero((requests["time"] < time) & (self.simulation.ends > time))


def _percentile(values: Floats, weights: Floats, percentile: float) -> float:
    order = np.argsort(values)
    shares = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(shares, shares[-1] * percentile / 100)])


class Plan(NamedTuple):
    """Its clock starts when the first requests are sent, `lead` seconds before the window."""

    trace: Trace  # the requests to send
    start: float  # of the window, in the trace's own time
    lead: float
    seconds: float
    num_warm: int
    generated: Ints  # how many of its output tokens each begins with
    at: Floats  # when it is sent, or how long after the end of the one that it follows
    follows: Ints

    @property
    def contexts(self) -> Ints:
        contexts: Ints = self.trace.requests["prompt_len"] + self.generated
        return contexts


def plan_of(forecast: Forecast, replica: Replica, from_the_beginning: bool = False) -> Plan:
    """`from_the_beginning` does without a warm start, to check it against."""
    share, start = forecast.share, forecast.start
    requests, lead = share.trace.requests, 0.0
    if len(warm := forecast.in_flight_at(start)):
        contexts = requests["prompt_len"][warm] + forecast.simulation.generated_by(start)[warm]
        lead = 2 * replica.seconds_to_admit(contexts).sum()
        lead += LEAD_SECONDS + LEAD_STEPS * forecast.slowest
    lead = max(0.0, min(math.inf if from_the_beginning else lead, start - requests["time"][0]))
    opens = start - lead
    warm, generated = forecast.in_flight_at(opens), np.zeros(len(requests), np.int64)
    generated[warm] = forecast.simulation.generated_by(opens)[warm]
    generated = np.minimum(generated, requests["output_len"] - 1)
    at, follows = (requests["time"] - opens).clip(0), np.full(len(requests), NO_PARENT)
    earliest = np.where(requests["time"] < opens, np.inf, at)
    earliest[warm] = 0
    # A turn with a delay waits for the real end of the one before it.
    quickest = float(replica.pace(np.ones(1), np.zeros(1))[0]) / 2
    latest_turns: dict[int, int] = {}
    for index, (session, delay) in enumerate(requests[["session", "delay"]].tolist()):
        before, latest_turns[session] = latest_turns.get(session), index
        if before is None or math.isnan(delay) or requests["time"][index] < opens:
            continue
        if math.isinf(earliest[before]):
            earliest[index] = at[index] = min(at[index], delay)
        else:
            decoding = (requests["output_len"][before] - generated[before]) * quickest
            follows[index], at[index] = before, delay
            earliest[index] = earliest[before] + decoding + delay
    sent = earliest < lead + share.seconds
    follows = np.where(follows == NO_PARENT, NO_PARENT, (np.cumsum(sent) - 1)[follows])
    parts = generated[sent], at[sent], follows[sent]
    return Plan(share.trace.take(sent), start, float(lead), share.seconds, len(warm), *parts)


def schedule_of(
    plan: Plan, forecast: Forecast, workload: Workload, front_ends: int, seed: int
) -> Iterator[Scheduled]:
    """One at a time, since a prompt's tokens are needed only until they are encoded."""
    at_once = int(forecast.requests.max(initial=1))

    def own_tokens(lengths: Sequence[int], counts: Sequence[int]) -> list[Tokens]:
        generator = np.random.default_rng((workload.info.seed % (1 << 64), seed))
        vocab = workload.info.vocab_size
        own = [generator.integers(vocab, size=count, dtype=np.int32) for count in counts]
        # Requests that decode together end in different passages, as those of a batch do.
        for first in range(0, len(own), at_once) if workload.stitches else ():
            texts = workload.passages(lengths[first : first + at_once], (seed, first))
            for text, tokens in zip(texts, own[first : first + at_once], strict=True):
                tokens[DISTINCT_TOKENS:] = text[len(text) - len(tokens) + DISTINCT_TOKENS :]
        return own

    prompts = SharedPrompts(plan.contexts.tolist(), sharing_of(plan.trace), own_tokens)
    outputs = plan.trace.requests["output_len"] - plan.generated
    routes = route(plan.trace, front_ends, forecast.slowest)
    columns = (each.tolist() for each in (outputs, plan.at, plan.follows, routes))
    for index, (output_len, at, follows, front_end) in enumerate(zip(*columns, strict=True)):
        after = None if follows == NO_PARENT else follows
        yield Scheduled(prompts[index].tolist(), output_len, at, after, front_end)
