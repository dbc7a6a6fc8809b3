"""Random work for the writer: every order of axes, alignment, padding and type of key."""

import random

import numpy as np
import torch

from kvfill.core.writer import (
    Bank,
    Banks,
    BankTransfer,
    Buffers,
    Moves,
    Place,
    Targets,
    TokenLayout,
    Transfer,
    bus,
    torch_path,
)
from kvfill.core.writer.moves import KEY_TYPES

ROWS = 5
REGION = 1 << 19
EVERYWHERE = tuple(Place)
IN_REACH = Place.DEVICE, Place.PINNED


def placed(tensors, places, device):
    """A buffer for each tensor, which take turns in these places."""
    places = [places[index % len(places)] for index in range(len(tensors))]
    put = {
        Place.DEVICE: lambda tensor: tensor.to(device),
        Place.PINNED: lambda tensor: bus.host_bytes(len(tensor), torch.device(device)).copy_(
            tensor
        ),
        Place.PAGEABLE: lambda tensor: tensor,
    }
    return Buffers([put[at](each) for each, at in zip(tensors, places, strict=True)], places)


def random_view(draw, region):
    unit = draw.choice([1, 4, 16, 64])
    sizes = [ROWS, draw.randint(1, 3), draw.randint(1, 4)]
    width = unit * draw.choice([1, 3, 33, 70])
    strides, stride = [0, 0, 0], width
    for axis in draw.sample(range(3), 3):
        strides[axis] = stride + unit * draw.choice([0, 0, 0, 1])
        stride = strides[axis] * sizes[axis]
    offset = region.storage_offset() + unit * draw.randrange(3)
    return region.as_strided((*sizes, width), (*strides, 1), offset), unit


def random_step(seed, device="cpu", places=IN_REACH):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    counts = [draw.randint(1, 3) for _ in range(draw.randint(1, 2))]
    memory = torch.zeros(sum(counts), REGION, dtype=torch.uint8, device=device)
    sources = torch.from_numpy(numbers.integers(1, 256, (3, 1 << 16), np.uint8))
    buffers, transfers = placed(list(sources), places, device), []
    for regions in memory.split(counts):
        views, units = zip(*(random_view(draw, region) for region in regions), strict=True)
        targets, rows = Targets(views), np.array(draw.sample(range(ROWS), draw.randint(1, 4)))
        kind = draw.choice(["located", "located", "shared", "shared", "picked", "hashed"])
        if kind in ("picked", "hashed"):
            bank = sources[0].to(device)
            transfers.append(_from_banks(draw, numbers, targets, rows, bank, units, kind))
            continue
        pages = draw.randint(1, 3) if kind == "shared" else len(rows)
        by_target = Place.PAGEABLE not in places and draw.random() < 0.5
        which = numbers.integers(3, size=(len(views), 1) if by_target else (1, pages))
        offsets = numbers.integers(100, size=(len(views), pages)) * np.array(units)[:, None]
        shared = numbers.integers(pages, size=len(rows)) if kind == "shared" else None
        transfers.append(Transfer(targets, rows, buffers, which, offsets, shared))
    return memory, transfers


def _from_banks(draw, numbers, targets, rows, buffer, units, kind):
    banks = [Bank(buffer, unit, granule=draw.choice([1, 3, 8])) for unit in units]
    if kind == "picked":
        shape = draw.choice([1, len(units)]), len(rows)
        return BankTransfer(Banks(targets, banks), rows, numbers.integers(100, size=shape))
    banks = [bank._replace(factor=draw.getrandbits(63) | 1, mask=127) for bank in banks]
    words = numbers.integers(-(1 << 63), 1 << 63, (1, len(rows)))
    return BankTransfer(Banks(targets, banks), rows, words)


def written_by(kernel, seed, device="cpu", places=IN_REACH):
    memory, transfers = random_step(seed, device, places)
    kernel(transfers)
    return memory.cpu()


def assert_same_as_torch(kernel, seed, device="cpu", places=IN_REACH):
    expected = written_by(torch_path.write, seed, "cpu", places)
    assert expected.any()
    assert torch.equal(written_by(kernel, seed, device, places), expected)


def _view_past_4_gib(device):
    # Never touched, so on the host it takes address space and no memory.
    memory = torch.empty(5 << 30, dtype=torch.uint8, device=device)
    return memory.as_strided((5, 1, 1, 64), (1 << 30, 64, 64, 1)).zero_()


def assert_writes_past_4_gib(kernel, mover, device="cpu"):
    view, zero = _view_past_4_gib(device), np.array([[0]])
    buffers = placed([torch.ones(64, dtype=torch.uint8)], [Place.DEVICE], device)
    run, no_turn = np.array([[4, 0, 0, 1, 0]]), np.zeros((1, 2, 0), np.float32)
    moves = Moves(
        Targets([view]), TokenLayout(1, 1, 64), buffers, zero, zero, zero[0], run, no_turn
    )
    transfer = Transfer(Targets([view]), np.array([4]), buffers, zero, zero)
    for write, work in ((kernel, [transfer]), (mover, moves)):
        write(work)
        assert view.flatten(1).sum(1).tolist() == [0, 0, 0, 0, 64]
        view.zero_()


def random_layout(seed, transposed=False):
    """Whole, partial and trailing rotary channels in both pairings, or none."""
    draw, dtype = random.Random(seed), KEY_TYPES[seed % len(KEY_TYPES)]
    first, pairs = draw.choice([0, 0, 3, 16, 288]), draw.choice([0, 1, 3, 8, 16, 20])
    keys = first + 2 * pairs + draw.choice([0, 0, 5])
    elements = max(1, keys + draw.choice([0, 7, 32]))
    aligned = elements * dtype.itemsize % 16 == 0 and draw.random() < 0.8
    sizes = draw.randint(1, 2), draw.choice([1, 4, 16, 21]), elements
    rest = draw.random() < 0.5, keys * transposed, 16 if aligned else dtype.itemsize
    return TokenLayout(*sizes, dtype, first, pairs, *rest)


def random_moves(seed, layout, device="cpu", places=IN_REACH):
    """With every size of value, and turns that multiply exactly: results must agree to the bit."""
    numbers, (heads, slots, record) = np.random.default_rng(seed), layout.page_shape
    padded = record + layout.alignment * int(numbers.integers(2)) * (not layout.transposed)
    memory = torch.zeros(2, ROWS, heads * slots * padded, dtype=torch.uint8, device=device)
    if layout.transposed or numbers.integers(2):
        views = memory.unflatten(2, (heads, slots, padded))
    else:
        views = memory.unflatten(2, (slots, heads, padded)).transpose(2, 3)
    limits, size = torch.finfo(layout.dtype), 4 * heads * slots * layout.elements
    scales = numbers.choice(
        [max(limits.tiny, 2**-60) / 16, 1 / 16, min(limits.max, 2**60) / 128], size
    )
    values = torch.tensor(numbers.integers(-127, 128, size) * scales).to(layout.dtype)
    buffers = placed([values.roll(shift).view(torch.uint8) for shift in range(3)], places, device)
    runs = []
    for row in numbers.permutation(ROWS)[:3]:
        cuts = np.unique([0, *numbers.integers(slots, size=2), slots])
        for start, count in zip(cuts, np.diff(cuts), strict=False):
            runs.append(
                [row, start, numbers.integers(slots - count + 1), count, numbers.integers(4)]
            )
    which = numbers.integers(3, size=(1, 3))
    offsets = numbers.integers(4, size=(2, 3)) * heads * slots * record
    turns = (numbers.integers(-64, 65, (4, 2, layout.pairs)) / 64).astype(np.float32)
    sources, targets = numbers.integers(3, size=len(runs)), Targets(views[..., :record].unbind())
    moves = Moves(targets, layout, buffers, which, offsets, sources, np.array(runs), turns)
    moves.check_bounds()
    return memory, moves


def assert_moves_as_torch(mover, seed, layout, device="cpu", places=IN_REACH):
    expected, reference = random_moves(seed, layout)
    torch_path.move(reference)
    memory, moves = random_moves(seed, layout, device, places)
    mover(moves)
    assert expected.any()
    assert torch.equal(memory.cpu(), expected)


def assert_keeps_every_value(mover, dtype, device="cpu"):
    """Each finite bit pattern of a small type, scaled by 1 and by what rounds or overflows."""
    words = torch.arange(1 << 8 * dtype.itemsize).to(
        torch.int16 if dtype.itemsize > 1 else torch.int8
    )
    words = words[words.view(dtype).float().isfinite()]
    if dtype == torch.bfloat16:  # Its subnormals are float32's too, which a processor may flush.
        words = words[words.view(dtype).abs() > 1e-30]
    words = torch.cat([words, words.new_zeros(-len(words) % 1024)])
    layout = TokenLayout(1, len(words) // 1024, 1024, dtype, pairs=512)
    turns = np.zeros((3, 2, 512), np.float32)
    turns[:, 0] = np.array([[1], [0.375], [1.5]])
    runs, zero = np.array([[row, 0, 0, layout.slots, row] for row in range(3)]), np.array([[0]])
    found = []
    for move, where in ((mover, device), (torch_path.move, "cpu")):
        view = torch.zeros(3, *layout.page_shape, dtype=torch.uint8, device=where)
        buffers = placed([words.view(torch.uint8)], [Place.DEVICE], where)
        move(Moves(Targets([view]), layout, buffers, zero, zero, np.zeros(3, int), runs, turns))
        found.append(view.cpu().view(dtype).float())
    assert torch.equal(found[0][0].flatten(), words.view(dtype).float())
    assert torch.equal(*found)
