"""Copies pages and tokens into a cache. Imports only torch, numpy and a kernel compiler."""

from kvfill.core.writer.moves import Moves, TokenLayout
from kvfill.core.writer.transfer import (
    Bank,
    Banks,
    BankTransfer,
    Buffers,
    Ints,
    Place,
    Targets,
    Transfer,
)
from kvfill.core.writer.writer import Work, Writer

__all__ = [
    "Bank",
    "BankTransfer",
    "Banks",
    "Buffers",
    "Ints",
    "Moves",
    "Place",
    "Targets",
    "TokenLayout",
    "Transfer",
    "Work",
    "Writer",
]
