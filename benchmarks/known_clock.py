"""The step that `kvfill bench` reports against one that is known. Needs the latest vLLM."""

import contextlib
import itertools
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import print_headings, print_row
from kvfill.log import WarningCollector
from kvfill.measure import BenchConfig
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.local.engine import running_engine
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.progress import ignore
from kvfill.measure.sweep.grid import Sweep
from kvfill.measure.sweep.result import BenchProvenance
from tests.support.known_clock import FLAGS, Device

TINY_LLAMA = Path(__file__).parents[1] / "tests/data/tiny-models/llama.json"
BATCHES = (1, 4, 16, 32, 64, 256, 1024)
STEP_MS, CONTEXT, OUTPUT_LEN, REPEATS = 5.0, 256, 128, 3
# What vLLM calls on the connector in a step that admits no request.
HOOKS = (
    *("build_connector_meta", "bind_connector_metadata", "start_load_kv", "wait_for_save"),
    "get_kv_connector_stats",
)


def reported_step_ms(engine, batch, step_ms):
    Device.step_ms = step_ms
    config = BenchConfig(
        contexts=[CONTEXT], batches=[batch], output_len=OUTPUT_LEN, repeats=REPEATS
    )
    described = engine.provenance().model_dump()
    provenance = BenchProvenance(**described, strategy={}, output_len=OUTPUT_LEN, repeats=REPEATS)
    result = Sweep(engine, Workload(engine.info, OUTPUT_LEN), config, provenance, ignore).run()
    return result.points[0].step_ms_median


@contextlib.contextmanager
def calls_timed(owner, names):
    """Yields the start and end of every call to these methods."""
    calls = []

    def timed(method):
        def wrapper(*args, **kwargs):
            started = time.perf_counter()
            result = method(*args, **kwargs)
            calls.append((started, time.perf_counter()))
            return result

        return wrapper

    originals = {name: getattr(owner, name) for name in names}
    for name, method in originals.items():
        setattr(owner, name, timed(method))
    yield calls
    for name, method in originals.items():
        setattr(owner, name, method)


def costs_us(engine, batch):
    """Medians for a step on an instant device: vLLM's part, kvfill's loop, and its connector."""
    from vllm.v1.engine.core_client import InprocClient

    Device.step_ms = 0.0
    prompts = Workload(engine.info, OUTPUT_LEN).made_up_prompts([CONTEXT] * batch, 0)
    with (
        calls_timed(InprocClient, ["get_output"]) as steps,
        calls_timed(type(engine.connector), HOOKS) as hooks,
    ):
        engine.run(prompts, OUTPUT_LEN)
    costs = []
    for (start, stop), (next_start, _) in itertools.pairwise(steps):
        connector = sum(end - begin for begin, end in hooks if start <= begin < stop)
        costs.append((stop - start - connector, next_start - stop, connector))
    return [statistics.median(column) * 1e6 for column in zip(*costs, strict=True)]


def measure(model):
    Device.num_blocks = max(BATCHES) * (CONTEXT + OUTPUT_LEN) // 128 + 1
    words = [*FLAGS, "--block-size", "128", "--no-enable-prefix-caching"]
    flags = EngineFlags(model, [*words, "--max-num-seqs", str(max(BATCHES))])
    with running_engine(flags, "random", WarningCollector(), ignore) as engine:
        return [
            (batch, reported_step_ms(engine, batch, STEP_MS), *costs_us(engine, batch))
            for batch in BATCHES
        ]


def main():
    with tempfile.TemporaryDirectory() as model, contextlib.redirect_stdout(sys.stderr):
        shutil.copy(TINY_LLAMA, f"{model}/config.json")
        rows = measure(model)
    print_headings(
        *("batch", "vLLM's own step ms", "reported step ms", f"against {STEP_MS:g} ms"),
        *("kvfill's loop µs", "its connector µs", "both, µs a request"),
    )
    for batch, reported, vllm, loop, connector in rows:
        error = f"{reported / STEP_MS - 1:+.2%}" if vllm < STEP_MS * 1000 else "vLLM is slower"
        ours = f"{loop:.1f}", f"{connector:.1f}", f"{(loop + connector) / batch:.2f}"
        print_row(batch, f"{vllm / 1000:.2f}", f"{reported:.3f}", error, *ours)


if __name__ == "__main__":
    main()
