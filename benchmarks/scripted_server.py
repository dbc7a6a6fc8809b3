"""The step that `kvfill bench --url` reports against one that is known. Needs no vLLM."""

import itertools
import multiprocessing
import statistics
import time

from benchmarks.measuring import print_headings, print_row
from kvfill.measure import BenchConfig
from kvfill.measure.progress import ignore
from kvfill.measure.sweep.job import run_bench
from tests.support.scripted_server import in_a_thread

STEP_MS, CONTEXT, OUTPUT_LEN = 20.0, 256, 128
# Streams, and tokens in a chunk.
CASES = [(1, 1), (64, 1), (512, 1), (512, 4), (1024, 1)]


def serve(streams, tokens_per_chunk, pipe):
    """Sends its address, and when asked, the median of its own steps with every stream."""
    with in_a_thread(step_ms=STEP_MS, tokens_per_chunk=tokens_per_chunk) as server:
        pipe.send(server.url)
        pipe.recv()
    pairs = itertools.pairwise(server.steps)
    pipe.send(
        statistics.median(b - a for (a, running), (b, _) in pairs if running == streams) * 1000
    )


def measure(streams, tokens_per_chunk):
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(streams, tokens_per_chunk, theirs))
    server.start()
    try:
        config = BenchConfig(
            url=ours.recv(), contexts=[CONTEXT], batches=[streams], output_len=OUTPUT_LEN
        )
        started, computed = time.perf_counter(), time.process_time()
        result = run_bench(config, ignore)
        busy = (time.process_time() - computed) / (time.perf_counter() - started)
        ours.send(None)
        return result, busy, ours.recv()
    finally:
        server.kill()


def main():
    print_headings(
        *("streams", "tokens a chunk", "server's step ms", "TPOT ms", "error", "p99 ms"),
        *("client's CPU", "warns of a bottleneck"),
    )
    for streams, tokens_per_chunk in CASES:
        result, busy, true_ms = measure(streams, tokens_per_chunk)
        (point,) = result.points
        warned = any(caveat.kind == "slow_client" for caveat in result.caveats)
        times = f"{true_ms:.2f}", f"{point.tpot_ms:.2f}", f"{point.tpot_ms / true_ms - 1:+.2%}"
        others = f"{point.step_ms_p99:.1f}", f"{busy:.0%}", "yes" if warned else "no"
        print_row(streams, tokens_per_chunk, *times, *others)


if __name__ == "__main__":
    main()
