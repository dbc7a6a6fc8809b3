"""The step that `kvfill bench --url` reports against one that is known. Needs no vLLM."""

import asyncio
import multiprocessing
import time

from benchmarks.measuring import print_headings, print_row
from kvfill.measure import BenchConfig
from kvfill.measure.jobs.bench import run_bench
from kvfill.measure.progress import ignore
from tests.support.scripted_server import ScriptedServer

STEP_MS, CONTEXT, OUTPUT_LEN = 20.0, 256, 128
# Streams, and tokens in a chunk.
CASES = [(1, 1), (64, 1), (512, 1), (512, 4), (1024, 1), (2048, 1)]


def serve(tokens_per_chunk, pipe):
    asyncio.run(ScriptedServer(STEP_MS, tokens_per_chunk).serve(pipe.send))


def measure(streams, tokens_per_chunk):
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(tokens_per_chunk, theirs), daemon=True)
    server.start()
    try:
        config = BenchConfig(
            url=ours.recv(), contexts=[CONTEXT], batches=[streams], output_len=OUTPUT_LEN
        )
        started, computed = time.perf_counter(), time.process_time()
        result = run_bench(config, ignore)
        return result, (time.process_time() - computed) / (time.perf_counter() - started)
    finally:
        server.kill()


def main():
    print_headings(
        *("streams", "tokens a chunk", "TPOT ms", f"against {STEP_MS:g} ms", "p99 ms"),
        *("client's CPU", "warns of a bottleneck"),
    )
    for streams, tokens_per_chunk in CASES:
        result, busy = measure(streams, tokens_per_chunk)
        (point,) = result.points
        warned = any("bottleneck" in warning for warning in result.warnings)
        times = f"{point.tpot_ms:.2f}", f"{point.tpot_ms / STEP_MS - 1:+.2%}"
        others = f"{point.step_ms_p99:.1f}", f"{busy:.0%}", "yes" if warned else "no"
        print_row(streams, tokens_per_chunk, *times, *others)


if __name__ == "__main__":
    main()
