"""The time and memory that `size` takes to read a long trace and find its window. Needs no vLLM."""

import csv
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from kvfill.measure import SizeConfig
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.trace import read_requests_of
from kvfill.measure.sizing.traffic import Traffic

COUNTS = (100_000, 1_000_000)
START = datetime(2024, 5, 10)


def requests(count):
    """About twelve a second, with a day's swell, and a mean input of 8,000 tokens."""
    draw, seconds = random.Random(0), 0.0
    for _ in range(count):
        seconds += draw.expovariate(12 + 6 * math.sin(seconds / 13_751))
        yield seconds, 2 + round(draw.expovariate(1 / 8000)), 2 + round(draw.expovariate(1 / 200))


def as_mooncake(count):
    for index, (seconds, prompt, output) in enumerate(requests(count)):
        ids = [index % 10, *range(64 * index + 10, 64 * index + 9 + math.ceil(prompt / 512))]
        record = {"timestamp": round(seconds * 1000), "input_length": prompt}
        yield json.dumps(record | {"output_length": output, "hash_ids": ids}) + "\n"


def as_azure(count):
    yield "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    for seconds, prompt, output in requests(count):
        yield f"{START + timedelta(seconds=seconds)},{prompt},{output}\n"


def find_the_window(path):
    """Prints its seconds, those of only parsing the file, and the whole process's peak memory."""
    started, config = time.perf_counter(), SizeConfig(prompts=path, max_tpot_ms=40)
    trace = read_requests_of(read_prompt_file(path, config), config, None, lambda _: None)
    Traffic(trace, config)
    found = time.perf_counter()
    with path.open() as lines:
        for _ in csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines):
            pass
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(found - started, time.perf_counter() - found, peak_mib)


def run(name, lines):
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, name)).open("w") as file:
            file.writelines(lines)
        printed = subprocess.check_output([sys.executable, "-m", __spec__.name, path])
        return *map(float, printed.split()), path.stat().st_size >> 20


def main():
    counts = " | ".join(f"{count:,} requests s" for count in COUNTS)
    print(f"| trace | MiB | {counts} | ratio | over Python's parsing alone | peak MiB |")
    print("|---" * 7 + "|")
    for name, lines in (("mooncake.jsonl", as_mooncake), ("azure.csv", as_azure)):
        (few, *_), (many, parsing, peak, mib) = (run(name, lines(count)) for count in COUNTS)
        times = f"{few:.1f} | {many:.1f} | {many / few:.1f} | {many / parsing:.1f}"
        print(f"| `{name}` | {mib} | {times} | {peak:.0f} |")


if __name__ == "__main__":
    find_the_window(Path(sys.argv[1])) if sys.argv[1:] else main()
