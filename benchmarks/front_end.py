"""`kvfill bench --url` against a real `vllm serve` whose step is known. Needs the latest vLLM."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.measuring import print_headings, print_row
from kvfill import measure
from tests.support.fixtures import CONFIGS, save_tokenizer
from tests.support.known_clock import flags_with
from tests.support.servers import serving

CONTEXT, OUTPUT_LEN, NUM_BLOCKS = 64, 128, 1 << 15


def sweep(folder, step_ms, batches, flags):
    shutil.copy(CONFIGS / "llama.json", folder / "config.json")
    save_tokenizer(folder)
    # An engine that had to wait for a core would take longer than its known step.
    core, *others = os.sched_getaffinity(0)
    os.sched_setaffinity(0, others)
    flags = [*flags_with(step_ms=step_ms, num_blocks=NUM_BLOCKS, core=core), *flags]
    flags += ["--max-num-seqs", max(batches)]
    with serving(folder, {"strategy": "random"}, folder, *flags) as server:
        settings = {"url": server.url, "contexts": [CONTEXT], "output_len": OUTPUT_LEN}
        # One result for each, so that each has its own caveats.
        return [measure.bench(measure.BenchConfig(**settings, batches=[n])) for n in batches]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--step-ms", type=float, default=15)
    parser.add_argument("--batch", type=int, nargs="+", default=[16, 256])
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        results = sweep(Path(folder), args.step_ms, args.batch, flags)
    against = f"against {args.step_ms:g} ms"
    print_headings("batch", "engine_step_ms", against, "users' mean step ms", "caveats")
    for result in results:
        (point,) = result.points
        error = f"{point.engine_step_ms / args.step_ms - 1:+.1%}"
        kinds = ", ".join(caveat.kind for caveat in result.caveats) or "none"
        print_row(
            point.batch, f"{point.engine_step_ms:.2f}", error, f"{point.tpot_ms_mean:.2f}", kinds
        )


if __name__ == "__main__":
    main()
