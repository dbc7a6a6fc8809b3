"""A backend whose token events follow a script, for checking timers and sweeps."""

import itertools
import math

import numpy as np

from kvfill.measure import BenchConfig, load
from kvfill.measure.backend import DraftEvent, EngineInfo, Run, Timeline
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.progress import ignore
from kvfill.measure.sweep.grid import Sweep
from tests.support.processes import ROOT

RELEASED = ROOT / "tests/data/release-0.1.0"
DATES = itertools.count()  # Each sweep is a measurement of its own.


def run_of(events, until=math.inf, **fields):
    """`events` are (request, time in ms, number of tokens)."""
    request, time_ms, num_tokens = map(
        np.array, zip(*sorted(events, key=lambda e: e[1]), strict=True)
    )
    fields.setdefault("token_ids", [[] for _ in range(request.max() + 1)])
    steps = np.ones(len(request))
    return Run(timeline=Timeline(request, time_ms / 1000, num_tokens, steps, until=until), **fields)


class ScriptedBackend:
    """`step_ms(batch)` is asked once for each run."""

    def __init__(
        self, step_ms=lambda batch: 5.0, fits=15, drafts=0, accepts=0, fidelity="synthetic"
    ):
        self.info = EngineInfo(4096, "the model", 512, 0, 2048, drafts)
        self.step_ms, self.fits, self.accepts, self.fidelity = step_ms, fits, accepts, fidelity
        self.runs, self.uncached_prompt_tokens = [], None

    def exceeded_limit(self, shape):
        return "the KV cache" if sum(shape.prompt_lengths.values()) > self.fits else None

    def caveats(self):
        return []

    def run(self, prompts, output_len):
        prompts = list(prompts)
        batch, drafts = len(prompts), self.info.num_speculative_tokens
        self.runs.append((len(prompts[0]), batch))
        steps = -(-output_len // (1 + self.accepts))
        times = 100 + self.step_ms(batch) * np.arange(steps)
        return run_of(
            [(request, time, 1 + self.accepts) for time in times for request in range(batch)],
            drafts=[DraftEvent(t / 1000, batch * drafts, batch * self.accepts) for t in times],
            fidelities={self.fidelity} - {None},
        )


def sweep(backend, on_progress=ignore, provenance=None, explain=None, **settings):
    """`repeats=None` leaves their number to the sweep."""
    settings = {"contexts": [8], "repeats": 3} | settings
    config = BenchConfig(**{name: value for name, value in settings.items() if value is not None})
    shared = config.model_dump(
        include={"output_len", "repeats", "precision", "max_tpot_ms", "percentile"}
    )
    shared["num_speculative_tokens"] = backend.info.num_speculative_tokens
    described = load(RELEASED / "bench.json").provenance
    described = described.model_copy(
        update=shared | {"date": str(next(DATES))} | (provenance or {})
    )
    workload = Workload(backend.info, config.output_len)
    return Sweep(backend, workload, config, described, on_progress, explain).run()


class StepByStep(ScriptedBackend):
    """`step_ms(batch, step)` is asked for each step."""

    def run(self, prompts, output_len):
        batch = len(list(prompts))
        times = np.cumsum([self.step_ms(batch, step) for step in range(output_len)])
        return run_of([(request, time, 1) for time in times for request in range(batch)])
