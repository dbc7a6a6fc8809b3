"""How fast a device reads its memory.

vLLM has taken nearly all of that memory, so the KV cache is what is read, and nothing is written.
"""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter

import torch

# Many times a processor's own caches, which would flatter the rate.
LEAST_BYTES = 1 << 30
# On a GPU, enough to make the time of a launch and of the wait for its end a trifle.
MOST_GPU_BYTES = 16 << 30
PIECE_BYTES = 1 << 30  # Beyond 2 GiB, torch indexes with slower 64-bit numbers.
REPEATS = 3
ALIGNMENT = 256
# Neither kernel is the faster on every device.
READS: list[Callable[[torch.Tensor], object]] = [
    lambda piece: piece.view(torch.float32).sum(),
    lambda piece: piece.view(torch.int64).amax(),
]


def read_gb_per_s(views: Iterable[torch.Tensor], device: torch.device) -> float:
    """`views` are the cache's, as bytes and with blocks first."""
    views = [view for view in views if view.device.type == device.type]
    pieces = list(pieces_of(views, LEAST_BYTES if device.type == "cpu" else MOST_GPU_BYTES))
    if sum(map(len, pieces)) < LEAST_BYTES:  # So small a cache leaves memory free.
        pieces = [torch.ones(LEAST_BYTES, dtype=torch.uint8, device=device)]
    wait = torch.get_device_module(device).synchronize
    seconds = []
    for read in READS * REPEATS:
        wait(device)
        started = perf_counter()
        for piece in pieces:
            read(piece)
        wait(device)
        seconds.append(perf_counter() - started)
    return sum(map(len, pieces)) / min(seconds) / 1e9


def pieces_of(views: Iterable[torch.Tensor], most_bytes: int) -> Iterator[torch.Tensor]:
    """Contiguous stretches of the views' memory. Layers overlay each other, and these do not."""
    reached = 0
    for stretch in sorted(map(_stretch_of, views), key=torch.Tensor.data_ptr):
        address = stretch.data_ptr()
        start = -(-max(address, reached) // ALIGNMENT) * ALIGNMENT - address
        size = min(len(stretch) - start, most_bytes) // ALIGNMENT * ALIGNMENT
        if size > 0:
            yield from stretch[start : start + size].split(PIECE_BYTES)
            reached, most_bytes = address + start + size, most_bytes - size


def _stretch_of(view: torch.Tensor) -> torch.Tensor:
    """From its first block to its last. Beyond that, an extensible cache has no memory mapped.

    So where heads lie further apart than blocks, it is the first head's alone.
    """
    inner = [
        (n, step)
        for n, step in zip(view.shape, view.stride(), strict=True)
        if step <= view.stride(0)
    ]
    return view.as_strided([1 + sum((n - 1) * step for n, step in inner)], [1])
