"""The time and memory that reading a long trace takes, beside only parsing it. Needs no vLLM."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv

from kvfill.measure.inputs.description import describe_file
from kvfill.measure.inputs.files import read_prompt_file

START_US = 1_715_299_200_000_000
WRITTEN_AT_ONCE = 500_000


def requests(count):
    """In batches. A week has 27 million, with a mean input of 8,000 tokens."""
    draw, last = np.random.default_rng(0), 0.0
    for first in range(0, count, WRITTEN_AT_ONCE):
        size = min(WRITTEN_AT_ONCE, count - first)
        seconds = last + np.cumsum(draw.exponential(0.0224, size))
        last = seconds[-1]
        yield seconds, *(2 + draw.exponential(mean, size).astype(int) for mean in (8000, 200))


def as_azure(file, count):
    file.write(b"TIMESTAMP,ContextTokens,GeneratedTokens\n")
    plain = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    for seconds, inputs, outputs in requests(count):
        dates = pyarrow.array(
            START_US + (seconds * 1e6).astype(int), pyarrow.timestamp("us", "UTC")
        )
        pyarrow.csv.write_csv(pyarrow.table([dates, inputs, outputs], names=[*"abc"]), file, plain)


def as_mooncake(file, count):
    rows = (row for batch in requests(count) for row in zip(*map(list, batch), strict=True))
    for index, (seconds, prompt, output) in enumerate(rows):
        ids = [index % 10, *range(64 * index + 10, 64 * index + 9 - -prompt // 512)]
        record = {"timestamp": round(seconds * 1000), "input_length": int(prompt)}
        line = json.dumps(record | {"output_length": int(output), "hash_ids": ids})
        file.write(f"{line}\n".encode())


def read(path):
    describe_file(read_prompt_file(path))


def parse(path):
    if path.suffix == ".csv":
        pyarrow.csv.read_csv(path)
    else:
        with path.open() as lines:
            for line in lines:
                json.loads(line)


def measure(job, path):
    """Prints its seconds by the clock and of the processor, and the process's peak memory."""
    started, used = time.perf_counter(), time.process_time()
    {"read": read, "parse": parse}[job](path)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(time.perf_counter() - started, time.process_time() - used, peak_mib)


def run(job, path):
    printed = subprocess.check_output([sys.executable, "-m", __spec__.name, "--job", job, path])
    return tuple(map(float, printed.split()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv-rows", type=int, default=27_000_000)
    parser.add_argument("--json-rows", type=int, default=1_000_000)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return measure(args.job[0], Path(args.job[1]))
    print("| trace | rows | MiB | s | processor s | over parsing alone | peak MiB |")
    print("|---" * 7 + "|")
    traces = ("azure.csv", as_azure, args.csv_rows), ("mooncake.jsonl", as_mooncake, args.json_rows)
    for name, write, most in traces:
        for count in (most // 10, most):
            with tempfile.TemporaryDirectory() as folder:
                with (path := Path(folder, name)).open("wb") as file:
                    write(file, count)
                (wall, used, peak), (_, parsing, _) = run("read", path), run("parse", path)
                mib = path.stat().st_size >> 20
            figures = f"{wall:.1f} | {used:.1f} | {used / parsing:.1f} | {peak:.0f}"
            print(f"| `{name}` | {count:,} | {mib} | {figures} |", flush=True)
    return None


if __name__ == "__main__":
    main()
