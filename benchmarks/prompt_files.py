"""The time and memory that reading prompts takes, in processes that are capped at 1 GiB."""

import gzip
import itertools
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kvfill.measure.inputs.files import read_prompt_file

CAP_BYTES = 1 << 30
FILE_BYTES = 1000 << 20
COUNTS = (1, 40_000, 400_000)
WORDS = ["the", "of", "river", "decode", "cache", "long", "context", "a", "measure", "blue"]
TEXTS = [" ".join(random.Random(seed).choices(WORDS, k=400)) for seed in range(500)]
OBJECTS = [json.dumps({"id": 0, "prompt": text}) for text in TEXTS]
# A file's start, the block that is repeated, and its end.
FILES = {
    "p.jsonl": ("", "\n".join(OBJECTS) + "\n", ""),
    "p.jsonl.gz": ("", "\n".join(OBJECTS) + "\n", ""),
    "array.json": ("[", ",".join(OBJECTS) + ",", '"last"]'),
    "wrapped.json": ('{"data": [', ",".join(OBJECTS) + ",", '"last"]}'),
    "p.csv": ("id,prompt\n", "".join(f'0,"{text}"\n' for text in TEXTS), ""),
}


def write(path, start, block, end):
    pack = gzip.compress if path.suffix == ".gz" else bytes
    with path.open("wb") as file:
        file.write(pack(start.encode()))
        file.writelines(itertools.repeat(pack(block.encode()), FILE_BYTES // len(block)))
        file.write(pack(end.encode()))


def take(path, count):
    """Prints the processor's seconds for the reading alone, and the whole process's peak memory."""
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    started = time.process_time()
    prompts = read_prompt_file(Path(path), count=count).prompts()
    assert sum(1 for _ in itertools.islice(prompts, count)) == count
    print(time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)


def run(path, count):
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", __spec__.name, path, str(count)])
    return time.perf_counter() - started, *map(float, printed.split())


def main():
    counts = " | ".join(f"{count:,} prompts, processor s" for count in COUNTS[1:])
    print(f"| 1,000 MiB of | first prompt, with Python's start s | {counts} | ratio | peak MiB |")
    print("|---" * 6 + "|")
    for name, parts in FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name), *parts)
            (first, *_), (_, few, _), (_, many, peak) = (run(path, count) for count in COUNTS)
        seconds = " | ".join(f"{each:.2f}" for each in (first, few, many))
        print(f"| `{name}` | {seconds} | {many / few:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    take(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
