"""The processor time and the memory that sizing a long trace takes. Needs no vLLM.

They are those of the whole process: reading, simulating, and a replica that stands in for a server.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from benchmarks.long_trace import as_azure, as_mooncake
from benchmarks.sizing import H200


def measure(path):
    pool = H200(max_model_len=1 << 18)
    pool.caches_prefixes = True  # So that the simulation keeps track of them.
    with pytest.MonkeyPatch.context() as patch:
        result = pool.size(patch, path, max_tpot_ms=14, percentile=99)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{result.replicas} | {len(result.trials)} | {time.process_time():.0f} | {peak_mib}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv-rows", type=int, nargs="*", default=[1_000_000, 27_000_000])
    parser.add_argument("--json-rows", type=int, nargs="*", default=[1_000_000])
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.file:
        return measure(args.file)
    print("| trace | requests | replicas | trials | processor s | peak MiB |\n" + "|---" * 6 + "|")
    traces = [("mooncake.jsonl", as_mooncake, count) for count in args.json_rows]
    for name, write, count in traces + [("azure.csv", as_azure, n) for n in args.csv_rows]:
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, name)).open("wb") as file:
                write(file, count)
            command = [sys.executable, "-m", __spec__.name, "--file", path]
            figures = subprocess.check_output(command, text=True).strip()
        print(f"| `{name}` | {count:,} | {figures} |", flush=True)
    return None


if __name__ == "__main__":
    main()
