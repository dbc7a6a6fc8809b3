"""Kinds of traffic for `benchmarks.sizing`, each with a target that needs a few replicas."""

import csv
import gzip
import json
from datetime import datetime
from typing import NamedTuple

import numpy as np

from benchmarks.prefilling_pool import BLOCK, Prompts
from benchmarks.whole_pool import Requests


class Traffic(NamedTuple):
    """A session's turns stand in order. Only its first has a time, and the others a delay."""

    target_ms: float
    time: np.ndarray
    prompt: np.ndarray
    output: np.ndarray
    delay: np.ndarray | None = None
    hash_ids: np.ndarray | None = None  # a list for each, of blocks of 512 tokens

    def write(self, path):
        rows = zip(*(each.tolist() for each in (self.time, self.prompt, self.output)), strict=True)
        with path.open("w") as file:
            for row, (time, prompt, output) in enumerate(rows):
                record = {"time_s": time, "input_length": prompt, "output_length": output}
                if self.hash_ids is not None:
                    record["hash_ids"] = self.hash_ids[row]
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

    def prompts(self):
        """A turn begins with the prompt before it, and others share what their IDs say."""
        counts, requests = self.prompt // BLOCK, self.requests()
        order, firsts = np.argsort(self.time, kind="stable"), np.cumsum(counts) - counts
        columns = np.arange(counts.sum()) - np.repeat(firsts, counts)
        sessions = requests.session[np.argsort(order)]
        keys = (np.repeat(sessions, counts) + 1 << 32) + columns
        for row, ids in enumerate(() if self.hash_ids is None else self.hash_ids):
            whole = np.array(ids[: self.prompt[row] // 512], int)
            parts = (whole[:, None] * (512 // BLOCK) + np.arange(512 // BLOCK)).ravel()
            keys[firsts[row] : firsts[row] + len(parts)] = parts
        return Prompts(keys, firsts[order], np.full(len(order), 1 << 30))

    def times(self, multiple):
        """More users: each is like one of these, and comes within a moment of it."""
        draw, opens = np.random.default_rng(1), np.flatnonzero(self.time < np.inf)
        is_copied = draw.permutation(len(opens)) < (multiple - 1) * len(opens)
        session = np.cumsum(self.time < np.inf) - 1
        shifts = draw.uniform(0, np.median(np.diff(self.time[opens])), len(opens))
        new = self._replace(time=self.time + shifts[session])
        if self.hash_ids is not None:  # A copy has the IDs that another request has too.
            uses = np.bincount(np.concatenate(self.hash_ids))
            ids = [[x if uses[x] > 1 else x + len(uses) for x in each] for each in self.hash_ids]
            new = new._replace(hash_ids=np.array(ids, object))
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


def public(path, with_prefixes=False):
    """Mooncake's trace of conversations, or Azure's of 2023."""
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
    records = [(at, x) for at, x in records if int(x[names[0]]) > 1 and int(x[names[1]]) > 0]
    time = np.array([time for time, _ in records])
    prompt, output = (np.array([int(each[name]) for _, each in records]) for name in names)
    traffic = Traffic(target_ms, (time - time[0]).round(6), prompt, output)
    if with_prefixes and "hash_ids" in records[0][1]:
        # Its clock ticks every 3 s. Which moment a request came at matters to its first token.
        moments = np.sort(traffic.time + np.random.default_rng(0).uniform(0, 3, len(time)))
        ids = np.array([each["hash_ids"] for _, each in records], object)
        return traffic._replace(time=(moments - moments[0]).round(6), hash_ids=ids)
    return traffic
