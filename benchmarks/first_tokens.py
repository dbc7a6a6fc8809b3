"""Holds trials of a replica that prefills against other ways to the same figures, in turns.

`warm`: a late window on a warm cache, against a replay from the trace's beginning and a cold start.
It runs under vLLM's own server on the known clock, which needs the latest vLLM. The traffic is
agents' sessions, or a scaled copy of Mooncake's conversation trace if its path is given.
`peer`: against `vllm bench serve` on SmolLM2, after a real prefill of the shared prefix.
"""

import argparse
import contextlib
import gzip
import itertools
import json
import math
import random
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.measuring import print_headings, print_row
from kvfill.measure import SizeConfig
from kvfill.measure.backend import tail_params
from kvfill.measure.progress import ignore
from kvfill.measure.results.intervals import paired_change
from kvfill.measure.sizing.job import sizer_of
from kvfill.measure.sizing.plan import plan_of
from kvfill.measure.sizing.trials import Attempt, Setting
from tests.support.engines import SMOLLM, SMOLLM_FLAGS
from tests.support.pools import write_trace
from tests.support.servers import serving

START, WINDOW = 180, 25  # in seconds
CLOCK = {"step_ms": 10, "ms_per_request": 0.3, "ms_per_token": 0.12, "ms_per_token_and_1k": 0.02}
CACHED = [*SMOLLM_FLAGS, "--enable-prefix-caching"]


def mooncake(path):
    """With 1/16 of the prompts' tokens and 1/8 of the outputs', at 1.5 times the pace."""
    with gzip.open(path, "rt") as file:
        for each in map(json.loads, file):
            if each["timestamp"] / 1500 < START + WINDOW:
                yield {
                    "time_s": each["timestamp"] / 1500,
                    "input_length": -(-each["input_length"] // 16),
                    "output_length": 2 + each["output_length"] // 8,
                    "hash_ids": each["hash_ids"],
                    "block_size": 32,
                }


def agents():
    """A system prompt of 512 tokens, and turns that each add a tool's output."""
    draw = random.Random(0)
    for session in range(130):
        at, blocks = draw.uniform(0, START + WINDOW), draw.randint(20, 40)
        while at < START + WINDOW and blocks < 200:
            ids = [*range(16), *(1000 * (1 + session) + block for block in range(16, blocks))]
            yield {
                "time_s": at,
                "input_length": 32 * blocks,
                "output_length": draw.randint(20, 80),
                "hash_ids": ids,
                "session_id": session,
            }
            at, blocks = at + draw.uniform(2, 8), blocks + draw.randint(4, 14)


@contextlib.contextmanager
def trials_of(server, folder, requests, start, window):
    """Yields what runs that window as a trial, from its lead and whether its cache is warmed."""

    def run(lead=None, is_warm=True):
        simulator = sizer.simulator
        late = [simulator.parts[0]._replace(start=start, stop=start + window)]
        share = replace(simulator, parts=late).hardest(1, "time")
        plan = plan_of(share, simulator.prefixes, simulator.model, simulator.slo, lead)
        plan = plan if is_warm else plan._replace(fills=[])
        return sizer.run_once(Attempt(Setting(1, "time"), plan, None)).trial

    trace = write_trace(folder / "trace.jsonl", sorted(requests, key=lambda each: each["time_s"]))
    settings = {"max_tpot_ms": 100, "max_ttft_ms": 2000, "window": window}
    with sizer_of(SizeConfig(url=server.url, prompts=trace, **settings), ignore) as sizer:
        yield run


@contextlib.contextmanager
def warm(folder, path):
    from tests.support.known_clock import flags_with

    def figures(*how):
        started = time.perf_counter()
        trial = run(*how)
        return {
            "prefix hits, %": 100 * trial.prefix_hit_rate,
            "mean TPOT ms": trial.tpot_ms_mean,
            "median first token ms": trial.ttft_ms.p50,
            "p90 first token ms": trial.ttft_ms.p90,
            "seconds taken": time.perf_counter() - started,
        }

    flags = [*CACHED, *flags_with(**CLOCK), "--max-model-len", 8192, "--block-size", 16]
    flags += ["--max-num-batched-tokens", 2048, "--num-gpu-blocks-override", 20_000]
    requests = mooncake(path) if path else agents()
    with (
        serving(SMOLLM, {"strategy": "random"}, folder, *flags) as server,
        trials_of(server, folder, requests, START, WINDOW) as run,
    ):
        yield {
            "from the beginning": lambda: figures(math.inf),
            "warm": figures,
            "cold": lambda: figures(None, False),
        }


@contextlib.contextmanager
def peer(folder, path):
    prefix, own, output, count, seeds = 1024, 128, 4, 10, itertools.count(1)
    gap, earlier = 2.5, 20  # The trace's own first request has long been prefilled by then.
    names = "median first token ms", "mean first token ms"

    def by_kvfill():
        ms = run().ttft_ms
        return dict(zip(names, (ms.p50, ms.mean), strict=True))

    def by_vllm():
        """Its warm-up is its first request, so that one is all in the cache and is left out."""
        server.bench(
            *("--dataset-name", "random", "--num-prompts", count + 1, "--seed", next(seeds)),
            *("--random-prefix-len", prefix, "--random-input-len", own, "--num-warmups", 1),
            *("--random-output-len", output, "--ignore-eos", "--request-rate", 1 / gap),
            *("--burstiness", "inf", "--extra-body", json.dumps(tail_params(1 << 30))),
            *("--save-result", "--save-detailed", "--result-dir", folder),
            *("--result-filename", "vllm.json"),
        )
        ms = [1000 * each for each in json.loads((folder / "vllm.json").read_text())["ttfts"][1:]]
        return dict(zip(names, (statistics.median(ms), statistics.fmean(ms)), strict=True))

    requests = [
        {"time_s": at * gap, "input_length": prefix + own, "output_length": output}
        | {"hash_ids": [*range(prefix // own), 100 + at], "block_size": own}
        for at in range(earlier + count)
    ]
    with (
        serving(SMOLLM, {"strategy": "random"}, folder, *CACHED) as server,
        trials_of(server, folder, requests, (earlier - 0.5) * gap, count * gap) as run,
    ):
        yield {"`vllm bench serve`": by_vllm, "`kvfill size`": by_kvfill}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", choices=["warm", "peer"])
    parser.add_argument("trace", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("an interval needs two --rounds or more")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(sys.stderr),
        {"warm": warm, "peer": peer}[args.against](Path(folder), args.trace) as ways,
    ):
        runs = {name: [] for name in ways}
        for index in range(args.rounds):
            for name in list(ways)[:: -1 if index % 2 else 1]:
                runs[name].append(ways[name]())
    first, second, *_ = runs
    print_headings("median (least to most)", *runs, f"{second}, against {first}")
    for figure in runs[first][0]:
        values = [[run[figure] for run in each] for each in runs.values()]
        change = paired_change(*values[:2])
        cells = (f"{statistics.median(v):.1f} ({min(v):.1f} to {max(v):.1f})" for v in values)
        print_row(
            figure, *cells, f"{change.estimate:+.1%} ({change.low:+.1%} to {change.high:+.1%})"
        )


if __name__ == "__main__":
    main()
