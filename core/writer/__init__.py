"""Copies pages into a cache. Imports only torch and a kernel compiler."""

from kvfill.core.writer.transfer import Buffers, Targets, Transfer
from kvfill.core.writer.writer import Writer

__all__ = ["Buffers", "Targets", "Transfer", "Writer"]
