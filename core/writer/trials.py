"""Compiles each kernel at start-up, and takes it only if it writes what the torch path does."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import torch

from kvfill.core.writer import bus, torch_path
from kvfill.core.writer.moves import Moves, TokenLayout
from kvfill.core.writer.staging import MOST_THREADS, Gather
from kvfill.core.writer.table import Copy
from kvfill.core.writer.transfer import Bank, Banks, BankTransfer, Buffers, Place, Targets, Transfer
from kvfill.log import logger

Kernel = Callable[[Sequence[Copy]], None]
Mover = Callable[[Moves], None]

MODULE_PREFIXES = {"cpu": "cpu", "cuda": "gpu"}


@functools.cache
def proven_kernel(device: torch.device) -> Kernel:
    """The device's own kernel for pages, or else the torch path."""
    try:
        module = _module(device, "kernel")
        with module.starting_up():
            _expect_same(copy_trial(module.write, device), copy_trial(torch_path.write, bus.HOST))
    except Exception as error:
        _warn(f"{device.type} kernel", error)
        return torch_path.write
    kernel: Kernel = module.write
    return kernel


@functools.cache
def proven_mover(device: torch.device, layout: TokenLayout) -> Mover | None:
    try:
        module = _module(device, "moves")
        with _module(device, "kernel").starting_up():
            written = move_trial(module.move, layout, device)
        _expect_same(written, move_trial(torch_path.move, layout, bus.HOST))
    except Exception as error:
        _warn(f"{device.type} kernel for stitching", error)
        return None
    mover: Mover = module.move
    return mover


def proven_gather(threads: int) -> Gather:
    """The host's kernel, on several threads."""
    if proven_kernel(bus.HOST) is torch_path.write:
        return torch_path.write
    gather: Gather = _module(bus.HOST, "kernel").Gatherer(min(threads, MOST_THREADS))
    return gather


def copy_trial(kernel: Kernel, device: torch.device) -> torch.Tensor:
    """Write dense, permuted and misaligned pages, from each kind of source. Returns the memory."""
    scratch = torch.zeros(3, 8 * 2 * 8 * 2304, dtype=torch.uint8, device=device)
    views = [
        scratch[0].view(8, 2, 8, 2304),
        scratch[1].view(8, 8, 2, 2304).transpose(1, 2)[..., :132],
        scratch[2].view(8, 2, 8, 2304)[..., 1:1100],
    ]
    targets = Targets(views)
    buffers = _in_both_places((torch.arange(1 << 16) % 251 + 1).to(torch.uint8), device)
    located = buffers, np.array([[0, 1]]), np.array([[0, 4096], [4, 64], [3, 10]])
    banks = [Bank(buffers.tensors[0], 16, 3, 0x2545F4914F6CDD1D + 2 * n, 1023) for n in range(3)]
    kernel(
        [
            Transfer(targets, np.array([3, 1]), *located),
            Transfer(targets, np.array([0, 7, 5]), *located, sources=np.array([1, 0, 1])),
            BankTransfer(Banks(targets, banks), np.array([6, 2]), np.array([[-5 << 50, 77]])),
        ]
    )
    return scratch.cpu()  # This waits for the kernel, so its sources can go.


def move_trial(mover: Mover, layout: TokenLayout, device: torch.device) -> torch.Tensor:
    """Move a whole page, and the two parts of another. Returns the memory.

    Its numbers are multiplied exactly, so every right kernel gives the same bits.
    """
    heads, slots, record = layout.page_shape
    generator = np.random.default_rng(0)
    size = 2 * heads * slots * layout.elements
    values = generator.choice([-3, -1.25, 0.5, 1.75] if layout.pairs else [1, 2, 3, 5], size)
    buffers = _in_both_places(torch.tensor(values).to(layout.dtype).view(torch.uint8), device)
    scratch = torch.zeros(2, 3, heads, slots, record, dtype=torch.uint8, device=device)
    cut, page_bytes = slots // 3, heads * slots * record
    runs = np.array([[2, 0, 0, slots, 0], [0, 0, cut, slots - cut, 1], [0, slots - cut, 0, cut, 0]])
    turns = generator.choice([-0.875, -0.375, 0.125, 0.625], (2, 2, layout.pairs))
    located = buffers, np.array([[0, 1]]), np.array([[0, page_bytes], [page_bytes, 0]])
    targets = Targets(scratch.unbind())
    moves = Moves(targets, layout, *located, np.array([1, 0, 1]), runs, turns.astype(np.float32))
    moves.check_bounds()
    mover(moves)
    return scratch.cpu()


def _in_both_places(data: torch.Tensor, device: torch.device) -> Buffers:
    on_host = bus.host_bytes(len(data), device).copy_(data)
    return Buffers([data.to(device), on_host], [Place.DEVICE, Place.PINNED])


def _module(device: torch.device, task: str) -> ModuleType:
    if device.type not in MODULE_PREFIXES:
        raise NotImplementedError("there is none for this kind of device")
    return importlib.import_module(f"kvfill.core.writer.{MODULE_PREFIXES[device.type]}_{task}")


def _expect_same(written: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(written, expected):
        raise RuntimeError("it wrote other bytes than the torch path")


def _warn(kernel: str, error: Exception) -> None:
    logger.warning(
        "the %s is not usable (%s: %s). Falling back to torch indexing: the same values, but a "
        "slower fill.",
        kernel,
        type(error).__name__,
        error,
    )
