"""Notices that a file has changed since start-up, and keeps it from changing while it is read."""

import fcntl
import os
import resource
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from kvfill.core.recording.errors import RecordingChangedError


class Version(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # `cp -p` puts the other time back

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class WatchedFile:
    __slots__ = ("_has_changed", "_path", "_takes_leases", "_version")

    def __init__(self, path: Path) -> None:
        self._path, self._has_changed = str(path), False
        with self._opened() as descriptor:
            self._version = Version.of(os.fstat(descriptor))
            self._takes_leases = _lease(descriptor)

    @contextmanager
    def held(self) -> Iterator[None]:
        """The file is as it was. Where it takes a lease, a writer waits until this ends."""
        with ExitStack() as lease:
            try:
                descriptor = lease.enter_context(self._opened())
            except FileNotFoundError:
                self._has_changed = True
                raise self._error() from None
            # A lease is refused while the file is open for writing.
            self._has_changed |= self._takes_leases and not _lease(descriptor)
            self._has_changed |= Version.of(os.fstat(descriptor)) != self._version
            if self._has_changed:
                raise self._error()
            if descriptor > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
                lease.close()  # The engine needs descriptors too.
            yield

    def check_mapping(self) -> None:
        """A mapping outlives its file's removal or replacement, but not a write to it."""
        try:
            now = Version.of(os.stat(self._path))
        except FileNotFoundError:
            return
        if now.inode == self._version.inode and now[:3] != self._version[:3]:
            raise self._error()

    @contextmanager
    def _opened(self) -> Iterator[int]:
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _error(self) -> RecordingChangedError:
        return RecordingChangedError(f"{self._path} has changed since the engine started")


def _lease(descriptor: int) -> bool:
    """Linux gives one to a file's owner, on a local file system, until the descriptor is closed."""
    try:
        # A waiting writer is announced by a signal, and the default one would end the process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True
