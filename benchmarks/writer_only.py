"""Where kvfill's dependencies are missing: the writer alone, reading as each strategy does."""

import torch

from kvfill.core.writer import Buffers, Targets, Transfer, Writer

RANDOM_BANK_BYTES = 8 << 20


def start(workload, strategy):
    transfers = []
    for blocks, views in workload.groups if strategy != "none" else []:
        targets, rows = Targets(views), blocks.flatten()
        offsets = torch.zeros(len(views), len(rows), dtype=torch.int64)
        if strategy == "random":
            offsets.random_(RANDOM_BANK_BYTES // 16).mul_(16)
        elif strategy == "replay":
            sizes = targets.page_bytes.expand_as(offsets)
            offsets = sizes.flatten().cumsum(0).view_as(offsets) - sizes
        size = int((offsets + targets.page_bytes).max())
        device = "cpu" if strategy == "replay" else targets.device
        bank = Buffers([torch.ones(size, dtype=torch.uint8, device=device)])
        transfers.append(Transfer(targets, rows, bank, torch.tensor([[0]]), offsets))
    writer = Writer([each.targets for each in transfers], from_host=strategy == "replay")
    return lambda: writer.write(transfers), writer
