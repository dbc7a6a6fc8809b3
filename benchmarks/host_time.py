"""The host's time for a fill with the launch stubbed out, beside a released commit's.

A GPU writes so quickly that this is much of its fill. It does not depend on the size of a page, so
the pages are tiny. The strategy's work, the checks and the kernel's table all count.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks import fillers
from benchmarks.measuring import median_seconds, print_headings, print_row
from benchmarks.workloads import Shape, Workload
from kvfill.core.writer import cpu_kernel

LAYERS, PAGES = 32, 65536
CASES = [(name, requests) for name in ("constant", "random", "replay") for requests in (1, 256)]


def measure_here():
    """This also runs on the release's source, so it uses only what both have."""
    torch.set_num_threads(1)
    shape, device, steps = Shape(LAYERS, 16, 1, 8, 8), torch.device("cpu"), []
    with tempfile.TemporaryDirectory() as scratch:
        for name, requests in CASES:
            workload = Workload(shape, requests, PAGES * shape.page_bytes / 2**20, "LBHNC", device)
            choice = {"name": name}
            if name == "replay":
                choice["path"] = f"{scratch}/{requests}"
                fillers.record(workload, Path(choice["path"]))
            steps.append(fillers.start(workload, choice)[0])
        cpu_kernel._launch = lambda *arguments: None
        return [median_seconds({"": step}, 200, device)[""] for step in steps]


def stitching_seconds(requests):
    """Of 1,024 tokens each. The release has no launch to stub out: torch does its work."""
    from kvfill.core.writer import cpu_moves

    shape, device = Shape(LAYERS, 16, 1, 8, 8), torch.device("cpu")
    workload = Workload(shape, requests, shape.mib_for(1024) * requests, "LBHNC", device)
    with tempfile.TemporaryDirectory() as scratch:
        fillers.record_passages(workload, Path(scratch))
        step, _ = fillers.start(workload, {"name": "replay", "path": scratch, "on_miss": "stitch"})
        with patch.object(cpu_kernel, "_launch"), patch.object(cpu_moves, "run_on_threads"):
            return median_seconds({"": step}, 50, device)[""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="by default the last release")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--here", action="store_true", help="print this source's seconds as JSON")
    args = parser.parse_args()
    if args.here:
        return print(json.dumps(measure_here()))

    from benchmarks.released import RELEASE, ROOT, run_in, source_of

    with source_of(args.commit or RELEASE) as released:
        seconds = {ROOT: [], released: []}
        for source in [ROOT, released] * args.rounds:  # They take turns, to share noise.
            printed = run_in(source, __file__, ["--here"], stdout=subprocess.PIPE).stdout
            seconds[source].append(json.loads(printed.splitlines()[-1]))
    print(f"{PAGES:,} pages in {LAYERS} layers, on one thread.\n")
    print_headings("strategy", "requests", "µs", "released, µs", "share of the release's time")
    medians = (map(statistics.median, zip(*each, strict=True)) for each in seconds.values())
    for case, ours, theirs in zip(CASES, *medians, strict=True):
        print_row(*case, f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", f"{ours / theirs:.2f}")
    torch.set_num_threads(1)
    for requests in (1, 256):
        print_row(
            "stitching, 1k each", requests, f"{stitching_seconds(requests) * 1e6:.0f}", "-", "-"
        )
    return None


if __name__ == "__main__":
    main()
