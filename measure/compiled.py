"""Compiles the loops that go over every request of a trace."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite.binding import ffi

Function = TypeVar("Function", bound=Callable[..., Any])

# Without this, vLLM 0.32's CPU worker cannot start in a process that has imported numba.
getattr(ffi.lib, "_fntab", {})["__dict__"] = {}


def compiled(function: Function) -> Function:
    """On its first call. The machine code is kept for later runs, where a folder can be written."""
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:
        return cast(Function, numba.njit(error_model="numpy")(function))
