"""One step's fill, beside the machine's limit and vLLM's built-in connector."""

import argparse
import importlib
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks import writer_only
from benchmarks.measuring import calls_in, median_seconds, print_headings, print_row, with_peak_mib
from benchmarks.workloads import ALL_SHAPES, SHAPES, Workload
from kvfill.core.writer.bus import HOST
from kvfill.core.writer.trials import proven_kernel

STRATEGIES = ["constant", "random", "replay", "stitch", "none"]
# Stitching costs much the same for a request of any length, so it is run with --tokens.
DEFAULT_STRATEGIES = [name for name in STRATEGIES if name != "stitch"]
PEER_STRATEGIES = ["constant", "random"]
PEER_HEADINGS = ["vs built-in", "its share", "its calls", "its MiB"]


def optional(module, consequence):
    try:
        return importlib.import_module(f"benchmarks.{module}")
    except ModuleNotFoundError as error:
        print(f"{error.name} is not installed, so {consequence}.")
        return None


def measure(workload, strategy, fillers, peer, repeats, scratch):
    device = workload.memory.device
    contiguous = workload.memory.view(-1)[: workload.num_bytes].view(torch.bfloat16)
    steps, choice = {"limit": partial(contiguous.fill_, 0.015)}, strategy
    if strategy == "replay":
        source = torch.ones(len(contiguous), dtype=torch.bfloat16, pin_memory=contiguous.is_cuda)
        steps["limit"] = partial(contiguous.copy_, source)
        if fillers:
            fillers.record(workload, scratch)
            choice = {"name": "replay", "path": str(scratch)}
    if strategy == "stitch":
        steps["limit"] = partial(contiguous.copy_, torch.ones_like(contiguous))
        fillers.record_passages(workload, scratch)
        choice = {"name": "replay", "path": str(scratch), "on_miss": "stitch"}

    def start_and_step():
        step, writer = (fillers or writer_only).start(workload, choice)
        at_start = writer.launches
        step()
        return step, writer.launches - at_start

    (steps["ours"], launches), memory = with_peak_mib(start_and_step, device)
    if peer and strategy in PEER_STRATEGIES:
        steps["peer"] = peer.start(workload, strategy)
    seconds = median_seconds(steps, repeats, device)
    ours, limit = seconds["ours"], seconds["limit"]
    speed = [f"{workload.num_bytes / ours / 1e9:.1f}", f"{limit / ours:.2f}"]
    row = [f"{ours * 1000:.2f}", *(["-", "-"] if strategy == "none" else speed)]
    row += [launches, calls_in(steps["ours"]), f"{memory:.0f}"]
    if "peer" not in steps:
        return row + ["-"] * len(PEER_HEADINGS) if peer else row
    _, peer_memory = with_peak_mib(steps["peer"], device)
    row += [f"{seconds['peer'] / ours:.1f}x", f"{limit / seconds['peer']:.2f}"]
    return [*row, calls_in(steps["peer"]), f"{peer_memory:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", nargs="+", choices=ALL_SHAPES, default=list(SHAPES))
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=DEFAULT_STRATEGIES)
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 64, 256])
    parser.add_argument("--layout", choices=["LBHNC", "LBNHC"], default="LBHNC")
    parser.add_argument("--mib", type=int, default=512, help="written in one step")
    parser.add_argument("--tokens", type=int, help="in each request, in place of --mib")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    fillers = optional("fillers", "the writer is timed alone, without the strategies' own work")
    peer = optional("peer", "the built-in connector is left out")
    if "stitch" in args.strategies and not fillers:
        parser.error("stitch needs kvfill's own dependencies")
    torch.set_num_threads(args.threads)
    device = torch.empty(0, device=args.device).device
    kernels = {each.type: proven_kernel(each).__module__.split(".")[-1] for each in (HOST, device)}
    if kernels["cpu"] == "cpu_kernel":
        from kvfill.core.writer.cpu_kernel import streaming_is_faster

        kernels["cpu"] += ", non-temporal stores" if streaming_is_faster() else ", plain stores"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, {args.threads} threads, torch {torch.__version__}, {args.layout}, {kernels}")
    print(
        "The limit is a contiguous fill_ of as many bytes; for replay, a copy_ from host memory; "
        "for stitch, a copy_ on the device.\n"
    )
    print_headings(
        *("pages", "requests", "strategy", "ms", "GB/s", "of limit"),
        *("launches", "torch calls", "extra MiB"),
        *(PEER_HEADINGS if peer else ()),
    )
    for shape in args.shapes:
        for requests in args.requests:
            mib = ALL_SHAPES[shape].mib_for(requests * args.tokens) if args.tokens else args.mib
            workload = Workload(ALL_SHAPES[shape], requests, mib, args.layout, device)
            for strategy in args.strategies:
                with tempfile.TemporaryDirectory() as scratch:
                    row = measure(workload, strategy, fillers, peer, args.repeats, Path(scratch))
                print_row(shape, requests, strategy, *row)


if __name__ == "__main__":
    main()
