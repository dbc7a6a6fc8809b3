"""Maps a file read-only, as a tensor."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import torch

# Python's mmap keeps a descriptor open for each file, and a recording can have more files than
# a process may open. Torch's mapping is writable, so Linux refuses one that is larger than RAM.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def map_file(path: Path) -> torch.Tensor:
    """The file's bytes. Writing to them is a segmentation fault."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(path))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size)
    return torch.frombuffer(memory, dtype=torch.uint8)
