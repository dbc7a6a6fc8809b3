"""Where kvfill's dependencies are missing: the writer alone, reading as each strategy does."""

import numpy as np
import torch

from kvfill.core.writer import (
    Bank,
    Banks,
    BankTransfer,
    Buffers,
    Place,
    Targets,
    Transfer,
    Writer,
    bus,
)

RANDOM_BANK_BYTES = 8 << 20


def start(workload, strategy):
    transfers = []
    for blocks, views in workload.groups if strategy != "none" else []:
        targets, rows = Targets(views), blocks.flatten().numpy()
        if strategy == "replay":
            transfers.append(_from_pinned_memory(targets, rows))
        else:
            starts = RANDOM_BANK_BYTES // 16 if strategy == "random" else 1
            transfers.append(_from_a_bank(targets, rows, starts))
    writer = Writer([each.targets for each in transfers], from_host=False)
    return lambda: writer.write(transfers), writer


def _from_pinned_memory(targets, rows):
    sizes = targets.page_bytes.repeat(len(rows), axis=1)
    offsets = sizes.cumsum().reshape(sizes.shape) - sizes
    pages = Buffers([bus.host_bytes(int(sizes.sum()), targets.device).fill_(1)], [Place.PINNED])
    return Transfer(targets, rows, pages, np.array([[0]]), offsets)


def _from_a_bank(targets, rows, starts):
    size = starts * 16 + int(targets.page_bytes.max())
    bank = torch.ones(size, dtype=torch.uint8, device=targets.device)
    numbers = np.random.default_rng(0)
    factors = numbers.integers(1, 1 << 63, len(targets)).tolist()
    banks = Banks(targets, [Bank(bank, 16, factor=each, mask=starts - 1) for each in factors])
    return BankTransfer(banks, rows, numbers.integers(1 << 63, size=(1, len(rows))))
