"""The one int64 array from which a kernel reads all the pages that a step copies.

It starts with a job for each target: a `PageRuns`, a `Bank`, and the last five fields below. After
the jobs come each transfer's rows and words. Where a transfer has no bank, its words are addresses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from kvfill.core.writer import bus
from kvfill.core.writer.transfer import BankTransfer, Transfer, grouped

(
    ADDRESS,
    ROW_STRIDE,
    OUTER,
    OUTER_STRIDE,
    OUTER_SOURCE_STRIDE,
    INNER,
    INNER_STRIDE,
    INNER_SOURCE_STRIDE,
    RUN,
    BANK,
    STEP,
    GRANULE,
    FACTOR,
    MASK,
    PAGES,
    ROWS_AT,
    STARTS_AT,  # Page p goes to rows `starts[p]` to `starts[p + 1]`; with 0 here, to row p.
    WORDS_AT,
    FIRST_TILE,
) = range(19)
JOB_FIELDS = FIRST_TILE + 1
NO_BANK = (0, 1, 1, 0, 0)

# A GPU program copies one tile of one source page.
TILE_BYTES = 32768

Copy = Transfer | BankTransfer


class Table(NamedTuple):
    entries: torch.Tensor
    jobs: int
    tiles: int


def build_table(transfers: Sequence[Copy], device: torch.device = bus.HOST) -> Table:
    """In host memory that the device can read."""
    jobs = sum(len(each.targets) for each in transfers)
    size = jobs * JOB_FIELDS + sum(each.num_entries + _num_starts(each) for each in transfers)
    memory = bus.host_bytes(size * 8, device).view(torch.int64)
    entries = memory.numpy()
    unwritten = entries[: jobs * JOB_FIELDS].reshape(jobs, JOB_FIELDS)
    end, tiles = unwritten.size, 0
    for transfer in transfers:
        targets, rows = transfer.targets, transfer.rows
        own, unwritten = unwritten[: len(targets)], unwritten[len(targets) :]
        shape = (transfer.words if isinstance(transfer, BankTransfer) else transfer.offsets).shape
        pages, rows_at, words_at, starts_at = shape[1], end, end + len(rows), 0
        end = rows_at + transfer.num_entries
        words = entries[words_at:end].reshape(shape)
        if isinstance(transfer, BankTransfer):
            own[:, BANK:PAGES], words[:] = transfer.banks.fields, transfer.words
        else:
            own[:, BANK:PAGES] = NO_BANK
            np.add(transfer.offsets, transfer.buffers.addresses[transfer.which], out=words)
            if transfer.sources is not None:
                order, starts = grouped(transfer.sources, pages)
                rows, starts_at, end = rows[order], end, end + len(starts)
                entries[starts_at:end] = starts
        entries[rows_at:words_at] = rows
        own[:, :BANK] = targets.page_runs
        own[:, PAGES:WORDS_AT] = pages, rows_at, starts_at
        own[:, WORDS_AT] = words_at + pages * np.arange(len(words))
        own_tiles = (targets.page_bytes[:, 0] + (TILE_BYTES - 1)) // TILE_BYTES * pages
        ends = own_tiles.cumsum() + tiles
        own[:, FIRST_TILE], tiles = ends - own_tiles, int(ends[-1])
    return Table(memory, jobs, tiles)


def _num_starts(transfer: Copy) -> int:
    if isinstance(transfer, BankTransfer) or transfer.sources is None:
        return 0
    return int(transfer.offsets.shape[1]) + 1
