"""The one int64 array from which a kernel reads a whole step's work.

It starts with a job for each target: a `PageRuns` and then the last four fields below. After the
jobs come each transfer's rows, and a source address for each target and row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvfill.core.writer.transfer import Transfer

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
    PAGES,
    ROWS_AT,
    SOURCES_AT,
    FIRST_TILE,
) = range(13)
JOB_FIELDS = FIRST_TILE + 1

# A GPU program copies one tile of one page.
TILE_BYTES = 32768


class Table(NamedTuple):
    entries: torch.Tensor
    jobs: int
    tiles: int


def build_table(transfers: Sequence[Transfer], pinned: bool = False) -> Table:
    jobs = sum(len(transfer.targets.page_runs) for transfer in transfers)
    size = jobs * JOB_FIELDS + sum(len(t.rows) + t.offsets.numel() for t in transfers)
    entries = torch.empty(size, dtype=torch.int64, pin_memory=pinned)
    fields: list[int] = []
    tiles = 0
    end = jobs * JOB_FIELDS
    for transfer in transfers:
        pages = len(transfer.rows)
        rows_at, sources_at = end, end + pages
        end = sources_at + transfer.offsets.numel()
        entries[rows_at:sources_at].copy_(transfer.rows)
        sources = entries[sources_at:end].view(-1, pages)
        torch.add(transfer.offsets, transfer.buffers.addresses[transfer.which], out=sources)
        for index, runs in enumerate(transfer.targets.page_runs):
            fields += (*runs, pages, rows_at, sources_at + index * pages, tiles)
            tiles += pages * -(-runs.page_bytes // TILE_BYTES)
    entries[: len(fields)].copy_(torch.tensor(fields))
    return Table(entries, jobs, tiles)
