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
from kvfill.text import as_text, checked_for_nul, not_text

MAX_BYTES = 1 << 30
MAX_RECORD_CHARS = 32 << 20
HEAD_CHARS = 1 << 18
GZIP_MAGIC = b"\x1f\x8b"


def too_large(path: Path) -> KVFillError:
    return KVFillError(
        f"{path} is too large: the limit is {MAX_BYTES >> 20} MiB, after decompression; "
        "--count reads only its start"
    )


def too_long(where: str) -> KVFillError:
    return KVFillError(f"{where} is too long: the limit is {MAX_RECORD_CHARS >> 20} MiB a record")


@dataclass
class Budget:
    """The bytes that may still be read, over all the files of one input."""

    path: Path
    left: int

    def spend(self, num_bytes: int) -> None:
        self.left -= num_bytes
        if self.left < 0:
            raise too_large(self.path)


class _CountedBytes(io.BufferedIOBase):
    def __init__(self, file: io.BufferedReader | gzip.GzipFile, budget: Budget) -> None:
        self._file, self._budget = file, budget
        self.newlines = 0

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1, /) -> bytes:
        data = self._file.read1(size)
        self._budget.spend(len(data))
        self.newlines += data.count(b"\n")
        return data


class Source:
    """Its start can be looked at before it is read, though a pipe cannot be rewound."""

    def __init__(self, path: Path, file: io.BufferedReader | gzip.GzipFile, budget: Budget) -> None:
        self.path, self.file, self.budget = path, file, budget
        self.first_bytes = file.peek(8)[:8]
        self.bytes = _CountedBytes(file, budget)
        self._text = as_text(self.bytes, self.first_bytes)

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @cached_property
    def head(self) -> str:
        return checked_for_nul(self._text.read(HEAD_CHARS), self.path)

    def chunks(self) -> Iterator[str]:
        yield self.head
        while chunk := self._text.read(HEAD_CHARS):
            yield checked_for_nul(chunk, self.path)

    def lines(self) -> Iterator[str]:
        """Not by `splitlines`, which also splits at characters that a JSON string may hold."""
        *whole, line = self.head.split("\n")
        yield from (f"{each}\n" for each in whole)
        number = len(whole)
        while line := line + self._text.readline(MAX_RECORD_CHARS + 1):
            number += 1
            if len(line) > MAX_RECORD_CHARS:
                raise too_long(f"{self.path}, line {number}")
            yield checked_for_nul(line, self.path)
            line = ""


@contextmanager
def open_source(path: Path, budget: Budget) -> Iterator[Source]:
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(GZIP_MAGIC):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            source = Source(path, file, budget)
            yield source
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise KVFillError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise KVFillError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError as error:
        raise not_text(path, error, source.bytes.newlines) from None
