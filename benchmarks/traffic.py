"""Kinds of traffic for `benchmarks.sizing`, each with a target that needs a few replicas."""

import csv
import gzip
import json
from datetime import datetime
from typing import NamedTuple

import numpy as np

from benchmarks.whole_pool import Requests


class Traffic(NamedTuple):
    """A session's turns stand in order. Only its first has a time, and the others a delay."""

    target_ms: float
    time: np.ndarray
    prompt: np.ndarray
    output: np.ndarray
    delay: np.ndarray | None = None

    def write(self, path):
        rows = zip(*(each.tolist() for each in (self.time, self.prompt, self.output)), strict=True)
        with path.open("w") as file:
            for row, (time, prompt, output) in enumerate(rows):
                record = {"time_s": time, "input_length": prompt, "output_length": output}
                if self.delay is not None and time < np.inf:
                    record["session_id"] = session = row
                elif self.delay is not None:  # Such a turn holds only what it adds.
                    added = prompt - int(self.prompt[row - 1] + self.output[row - 1])
                    record = {"session_id": session, "delay": 1000 * self.delay[row]}
                    record |= {"input_length": added, "output_length": output}
                file.write(json.dumps(record) + "\n")
        return path

    def requests(self):
        rows = np.arange(len(self.time))
        session = np.maximum.accumulate(np.where(self.time < np.inf, rows, 0))
        order = np.argsort(self.time, kind="stable")
        places = np.append(np.argsort(order), -1)
        follower = np.where(np.append(self.time[1:], 0) == np.inf, places[rows + 1], -1)
        delay = np.zeros(len(rows)) if self.delay is None else self.delay
        columns = self.time - self.time.min(), self.prompt, self.output, session, follower, delay
        return Requests(*(column[order] for column in columns))

    def times(self, multiple):
        """More users: each is like one of these, and comes within a moment of it."""
        draw, opens = np.random.default_rng(1), np.flatnonzero(self.time < np.inf)
        is_copied = draw.permutation(len(opens)) < (multiple - 1) * len(opens)
        session = np.cumsum(self.time < np.inf) - 1
        shifts = draw.uniform(0, np.median(np.diff(self.time[opens])), len(opens))
        new = self._replace(time=self.time + shifts[session])
        return self._replace(
            **{
                name: np.append(getattr(self, name), getattr(new, name)[is_copied[session]])
                for name in self._fields[1:]
                if getattr(self, name) is not None
            }
        )


def flow(draw, rate, start, stop, prompt, output, spread=0.5):
    """Poisson arrivals, and log-normal lengths with these means."""
    time = np.sort(draw.uniform(start, stop, round(rate * (stop - start))))

    def lengths(mean, most):
        return (
            (mean * draw.lognormal(-(spread**2) / 2, spread, len(time))).clip(8, most).astype(int)
        )

    return time, lengths(prompt, 100_000), lengths(output, max(4000, 3 * output))


def merged(target_ms, *flows):
    time, prompt, output = map(np.concatenate, zip(*flows, strict=True))
    order = np.argsort(time)
    return Traffic(target_ms, (time[order] - time.min()).round(6), prompt[order], output[order])


def bursty(draw):
    bursts = [
        flow(draw, draw.uniform(60, 160), at, at + 8, 3000, 250) for at in range(50, 600, 110)
    ]
    return merged(12, flow(draw, 15, 0, 600, 3000, 250), *bursts)


def two_peaks(draw):
    """Long prompts in the first hour, and many chats in the third."""
    documents, chats = flow(draw, 6, 1500, 1700, 40_000, 200), flow(draw, 130, 8000, 8150, 500, 300)
    return merged(10, flow(draw, 0.5, 0, 10_700, 2000, 200), documents, chats)


def sessions(draw):
    time, prompt, _ = flow(draw, 3, 0, 600, 6000, 300)
    turns = draw.integers(2, 12, len(time))
    session, firsts = np.repeat(np.arange(len(time)), turns), np.cumsum(turns) - turns
    _, added, output = flow(draw, len(session), 0, 1, 800, 300)
    grown = np.cumsum(added + np.roll(output, 1))
    times = np.full(len(session), np.inf)
    times[firsts] = (time - time[0]).round(6)
    contexts = prompt[session] + grown - grown[firsts][session]
    return Traffic(14, times, contexts, output, draw.exponential(4, len(session)).round(3))


KINDS = {
    "steady": lambda draw: merged(10, flow(draw, 80, 0, 240, 2000, 300)),
    "bursty": bursty,
    "two peaks": two_peaks,
    "heavy tails": lambda draw: merged(16, flow(draw, 30, 0, 480, 6000, 300, spread=1.3)),
    "cache-bound": lambda draw: merged(80, flow(draw, 12, 0, 480, 40_000, 400)),
    "reasoning": lambda draw: merged(24, flow(draw, 2, 0, 2400, 1500, 6000)),
    "sessions": sessions,
    "60 replicas": lambda draw: merged(14, flow(draw, 280, 0, 120, 16_000, 300, spread=0.3)),
    "past the graphs": lambda draw: merged(40, flow(draw, 300, 0, 90, 120, 250, spread=0.3)),
}


def public(path):
    """Mooncake's trace of conversations, or Azure's of 2023, without their shared prefixes."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        if ".jsonl" in path.suffixes:
            names, target_ms = ("input_length", "output_length"), 10
            records = [(each["timestamp"] / 1000, each) for each in map(json.loads, file)]
        else:
            names, target_ms = ("ContextTokens", "GeneratedTokens"), 5.5
            records = [
                (datetime.fromisoformat(each["TIMESTAMP"]).timestamp(), each)
                for each in csv.DictReader(file)
            ]
    rows = [(time, *(int(each[name]) for name in names)) for time, each in records]
    time, prompt, output = np.array([row for row in rows if row[1] > 1 and row[2] > 0]).T
    return Traffic(target_ms, (time - time[0]).round(6), prompt.astype(int), output.astype(int))
