"""Compiles the loops that go over every request of a trace."""

import functools
import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite.binding import ffi

Function = TypeVar("Function", bound=Callable[..., Any])

# Without this, vLLM 0.32's CPU worker cannot start in a process that has imported numba.
getattr(ffi.lib, "_fntab", {})["__dict__"] = {}


def compiled(function: Function) -> Function:
    """On its first call. The machine code is kept for later runs, where a folder can be written."""
    # numba names the code after the function, and would miss a change in another file that it uses.
    function.__qualname__ += f"_{_digest(Path(inspect.getfile(function)).parent):x}"
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:
        return cast(Function, numba.njit(error_model="numpy")(function))


@functools.cache
def _digest(folder: Path) -> int:
    return zlib.crc32(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py"))))
