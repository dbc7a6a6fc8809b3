"""Random steps for the writer: every order of axes, alignment and padding."""

import random

import torch

from kvfill.core.writer import Buffers, Targets, Transfer, torch_path

ROWS = 5
REGION = 1 << 19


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


def random_step(seed, device="cpu", source_device="cpu"):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    counts = [draw.randint(1, 3) for _ in range(draw.randint(1, 2))]
    memory = torch.zeros(sum(counts), REGION, dtype=torch.uint8, device=device)
    sources = torch.randint(1, 256, (2, 1 << 16), dtype=torch.uint8, generator=generator)
    buffers = Buffers(list(sources.to(source_device)))
    transfers = []
    for regions in memory.split(counts):
        views, units = zip(*(random_view(draw, region) for region in regions), strict=True)
        rows = torch.tensor(draw.sample(range(ROWS), draw.randint(1, 3)))
        shape = draw.choice([(len(views), 1), (1, len(rows))])
        which = torch.randint(2, shape, generator=generator)
        offsets = torch.randint(100, (len(views), len(rows)), generator=generator)
        offsets *= torch.tensor(units)[:, None]
        transfers.append(Transfer(Targets(views), rows, buffers, which, offsets))
    return memory, transfers


def written_by(kernel, seed, *devices):
    memory, transfers = random_step(seed, *devices)
    kernel(transfers)
    return memory.cpu()


def assert_same_as_torch(kernel, seed, *devices):
    expected = written_by(torch_path.write, seed)
    assert expected.any()
    assert torch.equal(written_by(kernel, seed, *devices), expected)


def assert_writes_past_4_gib(kernel, device="cpu"):
    # Never touched, so on the host it takes address space and no memory.
    memory = torch.empty(5 << 30, dtype=torch.uint8, device=device)
    view = memory.as_strided((5, 1, 1, 64), (1 << 30, 64, 64, 1)).zero_()
    buffers = Buffers([torch.ones(64, dtype=torch.uint8, device=device)])
    zero = torch.tensor([[0]])
    kernel([Transfer(Targets([view]), torch.tensor([4]), buffers, zero, zero)])
    assert view.flatten(1).sum(1).tolist() == [0, 0, 0, 0, 64]
