"""The host's time for a fill with the launch stubbed out.

A GPU writes so quickly that this is much of its fill. It does not depend on the size of a page, so
the pages are tiny. The strategy's work, the checks and the kernel's table all count.
"""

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


def fill_seconds():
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
    """Of 1,024 tokens each."""
    from kvfill.core.writer import cpu_moves

    shape, device = Shape(LAYERS, 16, 1, 8, 8), torch.device("cpu")
    workload = Workload(shape, requests, shape.mib_for(1024) * requests, "LBHNC", device)
    with tempfile.TemporaryDirectory() as scratch:
        fillers.record_passages(workload, Path(scratch))
        step, _ = fillers.start(workload, {"name": "replay", "path": scratch, "on_miss": "stitch"})
        with patch.object(cpu_kernel, "_launch"), patch.object(cpu_moves, "run_on_threads"):
            return median_seconds({"": step}, 50, device)[""]


def main():
    torch.set_num_threads(1)
    print(f"{PAGES:,} pages in {LAYERS} layers, on one thread.\n")
    print_headings("strategy", "requests", "µs")
    for case, seconds in zip(CASES, fill_seconds(), strict=True):
        print_row(*case, f"{seconds * 1e6:.0f}")
    for requests in (1, 256):
        print_row("stitching, 1k each", requests, f"{stitching_seconds(requests) * 1e6:.0f}")


if __name__ == "__main__":
    main()
