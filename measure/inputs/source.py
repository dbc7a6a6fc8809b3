"""One file or pipe, read once from its start, decompressed, and within limits."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kvfill.errors import KVFillError
from kvfill.text import as_text, not_text

MAX_BYTES = 64 << 30
MAX_ROWS = 100_000_000
MAX_RECORD_CHARS = 32 << 20
BLOCK_CHARS = 1 << 18
GZIP_MAGIC = b"\x1f\x8b"


def too_large(path: Path) -> KVFillError:
    return KVFillError(
        f"{path} is too large: the limit is {MAX_BYTES >> 30} GiB, after decompression; "
        "--count reads only its start"
    )


def too_many_rows(path: Path, limit: int = MAX_ROWS) -> KVFillError:
    return KVFillError(
        f"{path} holds too many rows: the limit is {limit:,}; --count reads only its start"
    )


def too_long(where: str) -> KVFillError:
    return KVFillError(f"{where} is too long: the limit is {MAX_RECORD_CHARS >> 20} MiB a record")


@dataclass
class ByteBudget:
    """The bytes that may still be read, over all the files of one input."""

    path: Path
    left: int

    def spend(self, num_bytes: int) -> None:
        self.left -= num_bytes
        if self.left < 0:
            raise too_large(self.path)


class Source:
    """Its start can be looked at before it is read, though a pipe cannot be rewound."""

    def __init__(
        self, path: Path, file: io.BufferedReader | gzip.GzipFile, budget: ByteBudget
    ) -> None:
        self.path, self.file, self.budget = path, file, budget
        self.is_packed = isinstance(file, gzip.GzipFile)
        self.first_bytes = file.peek(8)[:8]
        self._text = as_text(file, self.first_bytes)

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @cached_property
    def head(self) -> str:
        return self._next_block()

    def blocks(self) -> Iterator[str]:
        """Each ends with a line, unless that line is longer than a block."""
        yield self.head
        yield from iter(self._next_block, "")

    def whole_lines(self) -> Iterator[str]:
        """Blocks that always end with a line."""
        pieces: list[str] = []
        for block in self.blocks():
            pieces.append(block)
            if len(pieces) * 2 * BLOCK_CHARS > MAX_RECORD_CHARS + 2 * BLOCK_CHARS:
                raise too_long(f"a line of {self.path}")
            if block.endswith("\n"):
                yield "".join(pieces)
                pieces = []
        if any(pieces):
            yield "".join(pieces) + "\n"

    def _next_block(self) -> str:
        block = self._text.read(BLOCK_CHARS) + self._text.readline(BLOCK_CHARS)
        self.budget.spend(len(block))
        # Files that were joined keep their BOMs.
        return block.removeprefix("\ufeff").replace("\n\ufeff", "\n")


@contextmanager
def open_source(path: Path, budget: ByteBudget) -> Iterator[Source]:
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(GZIP_MAGIC):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            yield Source(path, file, budget)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise KVFillError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise KVFillError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError as error:
        raise not_text(path, error) from None
