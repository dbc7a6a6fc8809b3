"""Caches and steps for the fill benchmark. Needs only torch."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Shape:
    layers: int
    block_size: int
    heads: int
    key_channels: int
    value_channels: int
    # A hybrid has as many recurrent layers again, over the same memory.
    states: tuple[tuple[tuple[int, ...], torch.dtype], ...] = ()

    @property
    def channels(self):
        return self.key_channels + self.value_channels

    @property
    def page_bytes(self):
        return self.block_size * self.heads * self.channels * 2

    def mib_for(self, tokens):
        return (
            self.layers * self.page_bytes * (tokens // self.block_size + bool(self.states)) / 2**20
        )


SHAPES = {
    "llama-3-8b": Shape(32, 16, 8, 128, 128),
    "small-pages": Shape(30, 16, 3, 64, 64),
    "mla": Shape(27, 64, 1, 576, 0),
    "mamba-hybrid": Shape(
        4, 64, 8, 128, 128, (((3, 1024), torch.bfloat16), ((15, 64, 64), torch.float32))
    ),
}
# With one so small that 256 long contexts fit in a small machine's memory.
ALL_SHAPES = SHAPES | {"one-head": Shape(1, 64, 1, 64, 64)}


class Workload:
    """One step of about `mib` MiB, into blocks scattered over a bf16 cache of twice that size."""

    def __init__(self, shape, requests, mib, layout, device):
        self.shape, self.requests = shape, requests
        least = 2 if shape.states else 1
        each = max(least, round(mib * 2**20 / (shape.layers * shape.page_bytes * requests)))
        self.num_blocks = 2 * each * requests + 1
        size = shape.layers, self.num_blocks, shape.page_bytes
        self.memory = torch.zeros(size, dtype=torch.uint8, device=device)
        order = torch.randperm(self.num_blocks - 1, generator=torch.Generator().manual_seed(0))
        blocks = order[: each * requests].view(requests, each) + 1

        if layout == "LBHNC":
            pages = self.memory.unflatten(2, (shape.heads, shape.block_size, -1))
        else:
            pages = self.memory.unflatten(2, (shape.block_size, shape.heads, -1)).transpose(2, 3)
        # For each group: its blocks by request, and its byte views.
        self.groups = [(blocks[:, least - 1 :], list(pages))]
        if shape.states:
            sizes = [math.prod(state) * dtype.itemsize for state, dtype in shape.states]
            states = self.memory[:, :, None, None, : sum(sizes)]
            views = [view for layer in states for view in layer.split(sizes, dim=3)]
            self.groups.append((blocks[:, :1], views))
        self.num_bytes = sum(
            blocks.numel() * view[0].numel() for blocks, views in self.groups for view in views
        )
